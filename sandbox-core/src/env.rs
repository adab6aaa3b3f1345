//! Environment variables, whose values may be secrets.

use std::{collections::BTreeMap, fmt};

use crate::{Error, ErrorKind, Result, util::excerpt};

/// Linux refuses a longer argument or variable (`MAX_ARG_STRLEN`, less the closing NUL).
pub(crate) const MAX_STRING: usize = (128 << 10) - 1;
/// The most that all arguments, or all variables, may take together.
pub(crate) const MAX_TOTAL: usize = 512 << 10;

/// Environment variables. `Debug` shows the names and never the values.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    /// Sets a variable, replacing any earlier value.
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The names and values, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut total = 0;
        for (name, value) in self.iter() {
            let mut letters = name.bytes();
            let is_name = letters.next().is_some_and(|b| b.is_ascii_alphabetic() || b == b'_')
                && letters.all(|b| b.is_ascii_alphanumeric() || b == b'_');
            if !is_name {
                // What follows an `=` is a value that was put in the wrong place, and may be a secret.
                let shown = excerpt(name.split_inclusive('=').next().unwrap_or(name));
                return Err(Error::invalid(format!("{shown} is not a variable's name: use letters, digits and `_`")));
            }
            if value.contains('\0') {
                return Err(Error::invalid(format!("the variable {name} has a NUL; pass binary data in a file")));
            }
            let size = name.len() + 1 + value.len();
            total += size;
            if size > MAX_STRING || total > MAX_TOTAL {
                let message = format!("{name}: a variable may take 128 KiB and all 512 KiB; pass the data in a file");
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
        }
        Ok(())
    }
}

impl<N: Into<String>, V: Into<String>> Extend<(N, V)> for Env {
    fn extend<I: IntoIterator<Item = (N, V)>>(&mut self, variables: I) {
        variables.into_iter().for_each(|(name, value)| self.set(name, value));
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
