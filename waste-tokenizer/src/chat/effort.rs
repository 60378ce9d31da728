//! How hard a model is asked to think.

use std::str::FromStr;

use crate::Error;

/// How hard a model thinks before it answers. A model is given the nearest effort that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Effort {
    /// No thinking, or the least if the model always thinks. It is also read from `off` and
    /// `minimal`.
    None,
    /// `low`
    Low,
    /// `medium`
    Medium,
    /// `high`
    High,
    /// `xhigh`
    ExtraHigh,
    /// `max`
    Max,
}

impl Effort {
    /// The efforts at which a model thinks.
    pub(super) const LEVELS: [Self; 5] =
        [Self::Low, Self::Medium, Self::High, Self::ExtraHigh, Self::Max];

    /// What an error says of any other word.
    pub(super) const WORDS: &str = "must be none, minimal, low, medium, high, xhigh or max";

    /// The word for the effort in requests and templates.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::ExtraHigh => "xhigh",
            Self::Max => "max",
        }
    }

    pub(crate) fn thinks(self) -> bool {
        self != Self::None
    }

    /// Returns the nearest of `efforts`. Of two that are as near, it is the higher.
    pub(crate) fn nearest(self, efforts: &[Self]) -> Option<Self> {
        let distance = |effort: &Self| ((*effort as u8).abs_diff(self as u8), *effort < self);
        efforts.iter().copied().min_by_key(distance)
    }
}

impl FromStr for Effort {
    type Err = Error;

    /// Reads an effort's word, in any case.
    fn from_str(word: &str) -> Result<Self, Error> {
        match &*word.to_ascii_lowercase() {
            "none" | "off" | "minimal" => Ok(Self::None),
            word => {
                Self::LEVELS.into_iter().find(|level| level.as_str() == word).ok_or_else(|| {
                    let reason = Self::WORDS.into();
                    Error::Request {
                        field: "thinking_effort".into(),
                        reason,
                        is_unsupported: false,
                    }
                })
            }
        }
    }
}
