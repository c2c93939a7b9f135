//! Checks that run before the broker opens a port or its data directory.

use clap::error::ErrorKind;

use crate::config::Options;
use crate::services::OutboundHttp;
use crate::services::ReloadingAcceptor;

/// Loads the certificate, key and CA files, and reports an unusable one as a command-line error.
pub fn check_tls_files(options: &Options) -> Result<(), clap::Error> {
    let result =
        ReloadingAcceptor::open(&options.tls).and_then(|_| OutboundHttp::new(options)).map(drop);
    result.map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, format!("{error:#}\n")))
}
