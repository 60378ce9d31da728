//! The ids of tool calls.
//!
//! Clients expect an id to be unique in its conversation, and to have only letters, digits, `_` and `-`.
//! The ids that some models write, such as `functions.NAME:0`, are neither. Such an id travels inside
//! the client's, so that the next prompt repeats what the model wrote and can be reused.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

use crate::protocols::stamps::unique_id;

/// What stands between the random part of an id and the model's own.
const SEPARATOR: &str = "-waste-";

/// A new id for a call, to which the model may have given one itself.
pub(super) fn for_client(written: Option<&str>) -> String {
    let id = unique_id("toolu_");
    match written {
        Some(written) => id + SEPARATOR + &BASE64_URL_SAFE_NO_PAD.encode(written),
        None => id,
    }
}

/// The id that the model wrote for a call, or else the client's.
pub(super) fn for_model(id: Value) -> Value {
    let written = || {
        let (_, encoded) = id.as_str()?.split_once(SEPARATOR)?;
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
    };
    written().map_or(id, Value::String)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_its_own_id_back_from_one_that_suits_clients() {
        let ids = [(); 2].map(|()| for_client(Some("functions.light:0")));
        assert_ne!(ids[0], ids[1]);
        assert!(ids[0].bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)));
        assert_eq!(for_model(ids[0].as_str().into()), "functions.light:0");
        for other in [&for_client(None), "toolu_01D7FLrfh4GYq7yT1ULFeyMV", "a-waste-$"] {
            assert_eq!(for_model(other.into()), other);
        }
    }
}
