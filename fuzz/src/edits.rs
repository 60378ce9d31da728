//! Reading an input as edits.

use serde_json::{Value, json};

/// Where sizes and counts go wrong.
const NUMBERS: [u64; 16] = [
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

/// The bytes of an input, and zeros after them.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn pick<'t, T>(&mut self, options: &'t [T]) -> &'t T {
        &options[self.below(options.len())]
    }

    /// It takes no more bytes than it needs.
    pub fn below(&mut self, limit: usize) -> usize {
        let bytes = limit.saturating_sub(1).checked_ilog(256).map_or(0, |log| log + 1);
        (0..bytes).fold(0, |number, _| number << 8 | usize::from(self.byte())) % limit.max(1)
    }

    fn some(&mut self) -> Vec<u8> {
        (0..=self.below(16)).map(|_| self.byte()).collect()
    }

    /// Applies the rest of the input to a file.
    pub fn patch(mut self, sound: &[u8]) -> Vec<u8> {
        let mut file = sound.to_vec();
        while let Some(&kind) = self.0.split_off_first() {
            // Half of the edits go to the start, where the header is.
            let at = self.below(if kind < 128 { file.len().min(200) } else { file.len() });
            let (removed, added) = match kind % 8 {
                0..3 => (1, vec![self.byte()]),
                3 => (4, self.pick(&NUMBERS).to_le_bytes()[..4].to_vec()),
                4 => (0, self.some()),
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

    /// Applies the rest of the input to JSON, value by value or now and then to its text.
    pub fn edit(mut self, sound: &Value) -> Vec<u8> {
        let mut json = sound.clone();
        for _ in 0..24 {
            let Some(&kind) = self.0.split_off_first() else { break };
            if kind == u8::MAX {
                return self.patch(json.to_string().as_bytes());
            }
            let [target, source] = [(); 2].map(|()| self.below(count(&json)));
            let other = nth(&mut json, source).clone();
            let value = nth(&mut json, target);
            *value = match kind % 10 {
                0 | 1 => (*self.pick(&NUMBERS)).into(),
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
                5 => String::from_utf8_lossy(&self.some()).into(),
                6 => format!(
                    "{}{}",
                    value.as_str().unwrap_or_default(),
                    String::from_utf8_lossy(&self.some())
                )
                .into(),
                // Copies could double the size with each edit.
                _ if count(&other) > 200 => Value::Null,
                7 => other,
                _ => grown(value.take(), String::from_utf8_lossy(&self.some()).into(), other),
            };
        }
        json.to_string().into_bytes()
    }
}

fn grown(mut value: Value, key: String, member: Value) -> Value {
    match &mut value {
        Value::Object(members) => drop(members.insert(key, member)),
        Value::Array(items) => items.push(member),
        _ => return json!([value, member]),
    }
    value
}

fn count(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    1 + items
        .chain(value.as_object().into_iter().flat_map(|map| map.values()))
        .map(count)
        .sum::<usize>()
}

/// Values are numbered from 0, each before those inside it.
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
