//! Finds one value in a JSON document, and checks the syntax of the rest without allocating it.

use std::borrow::Cow;

use jiter::{Jiter, Peek};
use serde::de::IgnoredAny;

/// The document is not JSON, or has a scalar where the path needs an object or an array.
struct Mismatch;

impl From<jiter::JiterError> for Mismatch {
    fn from(_: jiter::JiterError) -> Self {
        Self
    }
}

/// The JSON source of a value, if the path leads to one.
type SearchResult<'a> = Result<Option<&'a str>, Mismatch>;

/// Implements [`crate::Pointer::find`] for the reference tokens `path`.
pub(crate) fn find_text<'a>(document: &'a [u8], path: &[String]) -> Option<Cow<'a, str>> {
    let mut reader = Reader { parser: Jiter::new(document), input: document };
    let first = reader.parser.peek().ok()?;
    let source = reader.search_value(first, path).ok()??;
    reader.parser.finish().ok()?;
    match source.strip_circumfix('"', '"') {
        Some(text) if text.bytes().any(|byte| byte == b'\\') => {
            serde_json::from_str(source).ok().map(Cow::Owned)
        }
        Some(text) => Some(text.into()),
        None => (source != "null").then_some(source.into()),
    }
}

struct Reader<'a> {
    parser: Jiter<'a>,
    /// What `parser` was created for.
    input: &'a [u8],
}

/// Each method consumes one value, of which `first` is the first byte.
impl<'a> Reader<'a> {
    #[inline]
    fn search_value(&mut self, first: Peek, path: &[String]) -> SearchResult<'a> {
        match (path.split_first(), first) {
            (None, _) => str::from_utf8(self.skip_value(first)?).map(Some).map_err(|_| Mismatch),
            (Some((name, path)), Peek::Object) => self.search_object(name, path),
            (Some((index, path)), Peek::Array) => self.search_array(index, path),
            (Some(_), _) => Err(Mismatch),
        }
    }

    /// Of several members called `name`, the last one counts.
    fn search_object(&mut self, name: &str, path: &[String]) -> SearchResult<'a> {
        let (mut source, mut next_name) = (None, self.parser.known_object()?);
        while let Some(is_match) = next_name.map(|other| other == name) {
            let first = self.parser.peek()?;
            if is_match {
                source = self.search_value(first, path)?;
            } else {
                self.skip_value(first)?;
            }
            next_name = self.parser.next_key()?;
        }
        Ok(source)
    }

    fn search_array(&mut self, index: &str, path: &[String]) -> SearchResult<'a> {
        // RFC 6901 allows no sign, and no leading zero.
        let is_index = index == "0" || !index.starts_with(['+', '0']);
        let index = index.parse::<usize>().ok().filter(|_| is_index);
        let (mut source, mut next_item, mut item_index) = (None, self.parser.known_array()?, 0);
        while let Some(first) = next_item {
            if index == Some(item_index) {
                source = self.search_value(first, path)?;
            } else {
                self.skip_value(first)?;
            }
            (next_item, item_index) = (self.parser.array_step()?, item_index + 1);
        }
        Ok(source)
    }

    /// Returns the value's source.
    #[inline]
    fn skip_value(&mut self, first: Peek) -> Result<&'a [u8], Mismatch> {
        let start = self.parser.current_index();
        match self.parser.known_skip(first) {
            Ok(()) => Ok(self.parser.slice_to_current(start)),
            Err(_) => self.skip_unusual_value(start),
        }
    }

    /// `jiter` rejects some valid JSON: an unpaired surrogate, 200 levels of nesting, and an integer
    /// of 4,300 digits. The slower `serde_json` does not.
    #[cold]
    fn skip_unusual_value(&mut self, start: usize) -> Result<&'a [u8], Mismatch> {
        let input = &self.input[start..];
        let mut values = serde_json::Deserializer::from_slice(input).into_iter::<IgnoredAny>();
        values.next().and_then(Result::ok).ok_or(Mismatch)?;
        let (source, rest) = input.split_at(values.byte_offset());
        *self = Self { parser: Jiter::new(rest), input: rest };
        Ok(source)
    }
}
