//! Reads the fuzzer's input as choices, and as edits to a valid file or JSON document.

use serde_json::{Value, json};

/// Numbers near the boundaries at which sizes and counts tend to go wrong.
const EDGE_CASES: [u64; 16] = [
    0,
    1,
    2,
    3,
    7,
    8,
    63,
    64,
    129,
    4096,
    65_535,
    1 << 20,
    1 << 31,
    (1 << 32) - 1,
    1 << 62,
    u64::MAX,
];

/// The bytes of the fuzzer's input that are still unread. Reading past the end gives zeros.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Chooses one of `options`.
    pub fn pick<'t, T>(&mut self, options: &'t [T]) -> &'t T {
        &options[self.below(options.len())]
    }

    /// Reads a number below `limit`, from as few bytes as can hold it.
    pub fn below(&mut self, limit: usize) -> usize {
        let bytes = limit.saturating_sub(1).checked_ilog(256).map_or(0, |log| log + 1);
        (0..bytes).fold(0, |number, _| number << 8 | usize::from(self.byte())) % limit.max(1)
    }

    fn short_bytes(&mut self) -> Vec<u8> {
        (0..=self.below(16)).map(|_| self.byte()).collect()
    }

    /// Applies the rest of the input to a file, as edits that replace, insert or delete bytes.
    pub fn patch(mut self, valid: &[u8]) -> Vec<u8> {
        let mut file = valid.to_vec();
        while let Some(&kind) = self.0.split_off_first() {
            // Half of the edits go to the start, where the header is.
            let at = self.below(if kind < 128 { file.len().min(200) } else { file.len() });
            let (removed, added) = match kind % 8 {
                0..3 => (1, vec![self.byte()]),
                3 => (4, self.pick(&EDGE_CASES).to_le_bytes()[..4].to_vec()),
                4 => (0, self.short_bytes()),
                5 => (self.below(64), Vec::new()),
                6 => (
                    0,
                    file.iter()
                        .skip(self.below(file.len()))
                        .take(self.below(64))
                        .copied()
                        .collect(),
                ),
                _ => (if kind % 32 == 7 { file.len() } else { 2 }, vec![self.byte(), self.byte()]),
            };
            file.splice(at..file.len().min(at + removed), added);
        }
        file
    }

    /// Applies the rest of the input to JSON. Most edits replace one value, and a few patch the text.
    pub fn edit(mut self, valid: &Value) -> Vec<u8> {
        let mut json = valid.clone();
        for _ in 0..24 {
            let Some(&kind) = self.0.split_off_first() else { break };
            if kind == u8::MAX {
                return self.patch(json.to_string().as_bytes());
            }
            let [target, source] = [(); 2].map(|()| self.below(count(&json)));
            let other = nth(&mut json, source).clone();
            let value = nth(&mut json, target);
            *value = match kind % 10 {
                0 | 1 => (*self.pick(&EDGE_CASES)).into(),
                2 => self.byte().into(),
                3 => value
                    .as_u64()
                    .unwrap_or(0)
                    .wrapping_add_signed((self.byte() as i8).into())
                    .into(),
                4 => self
                    .pick(&[
                        json!(null),
                        json!(true),
                        json!(false),
                        json!(-1),
                        json!(1e-45),
                        json!(1e39),
                        json!([]),
                        json!({}),
                        json!(""),
                    ])
                    .clone(),
                5 => String::from_utf8_lossy(&self.short_bytes()).into(),
                6 => format!(
                    "{}{}",
                    value.as_str().unwrap_or_default(),
                    String::from_utf8_lossy(&self.short_bytes())
                )
                .into(),
                // Large values are not copied, or each edit could double the size of the document.
                _ if count(&other) > 200 => Value::Null,
                7 => other,
                _ => with_member(
                    value.take(),
                    String::from_utf8_lossy(&self.short_bytes()).into(),
                    other,
                ),
            };
        }
        json.to_string().into_bytes()
    }
}

/// Adds `member` to an object or an array. Any other value becomes an array of the two.
fn with_member(mut value: Value, key: String, member: Value) -> Value {
    match &mut value {
        Value::Object(members) => drop(members.insert(key, member)),
        Value::Array(items) => items.push(member),
        _ => return json!([value, member]),
    }
    value
}

/// Counts `value` and all the values inside it.
fn count(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    1 + items
        .chain(value.as_object().into_iter().flat_map(|map| map.values()))
        .map(count)
        .sum::<usize>()
}

/// Finds a value by its number in a depth-first walk, in which `value` itself is number 0.
fn nth(value: &mut Value, mut number: usize) -> &mut Value {
    if number == 0 {
        return value;
    }
    let inner: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    };
    for value in inner {
        match count(value) {
            size if number <= size => return nth(value, number - 1),
            size => number -= size,
        }
    }
    unreachable!("a number below the count")
}
