use std::error::Error;

/// Joins `error` and its sources with colons, and omits a source that the text already contains.
/// Many libraries, kube among them, put a source in their own message too.
pub fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let sources = std::iter::successors(error.source(), |&source| source.source());
    sources.map(ToString::to_string).fold(error.to_string(), |text, source| {
        if text.contains(&source) { text } else { format!("{text}: {source}") }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct ChainedError(&'static str, Option<Box<ChainedError>>);

    impl std::fmt::Display for ChainedError {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str(self.0)
        }
    }

    impl Error for ChainedError {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(self.1.as_deref()?)
        }
    }

    #[test]
    fn each_cause_appears_once() {
        let wrap = |source, message| ChainedError(message, Some(Box::new(source)));
        let error = ["ApiError: denied (403)", "no pods"]
            .into_iter()
            .fold(ChainedError("denied", None), wrap);
        assert_eq!(format_error_chain(&error), "no pods: ApiError: denied (403)");
    }
}
