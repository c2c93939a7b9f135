//! Reads certificates and private keys from PEM files.

use std::io;
use std::path::Path;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Reads the certificates in the PEM file at `path`. Fails if there is none.
pub fn read_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| convert_pem_error(path, error))?;
    if certificates.is_empty() {
        Err(create_read_error(path, "it holds no certificate"))
    } else {
        Ok(certificates)
    }
}

/// Reads the first private key in the PEM file at `path`.
pub fn read_private_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| convert_pem_error(path, error))
}

/// Omits the parser's message: it quotes a line, which is the entire key if the line breaks were
/// lost.
fn convert_pem_error(path: &Path, error: pem::Error) -> io::Error {
    match error {
        pem::Error::Io(error) => create_read_error(path, error),
        pem::Error::NoItemsFound => create_read_error(path, "the file contains no private key"),
        _ => create_read_error(path, "it is not well-formed PEM"),
    }
}

/// Returns an error that names `path` and `cause`.
pub(crate) fn create_read_error(path: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot read {}: {cause}", path.display()))
}
