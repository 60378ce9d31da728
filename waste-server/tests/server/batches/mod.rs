//! Batches through the library, on a tiny random model.

mod images;
mod lines;
mod reruns;
mod stops;

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::Options;
use waste_model::format::synth::Shape;
use waste_server::Settings;
use waste_server::batch::{Batch, Error, Files, Shard, Status};

use crate::support::*;

/// A container, and a folder with the files `in` and `out`.
struct Job {
    model: TempDir,
    folder: TempDir,
    options: Options,
    settings: Settings,
    shard: Shard,
}

impl Job {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let (model, folder) = (container(Shape::Tiny), tempfile::tempdir().unwrap());
        let (options, settings, shard) = (exact(), Settings::default(), Shard::default());
        let job = Self { model, folder, options, settings, shard };
        job.write("in", input);
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn open(&self) -> Result<Batch, Error> {
        let files = Files::new(self.path("in"), self.path("out"))?.shard(self.shard);
        Batch::open(&self.model, &self.options, self.settings.clone(), files, &mut ())
    }

    fn run(&self) -> Status {
        self.open().unwrap().run(|_| ControlFlow::Continue(())).unwrap()
    }

    /// Asserts that it does not start, for a reason that has these words, and that no file changes.
    fn is_refused(&self, words: &str) {
        let files = || ["in", "out"].map(|name| fs::read(self.path(name)).ok());
        let before = files();
        let message = self.open().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert!(files() == before, "{message}");
    }

    /// The row of each line. No line may have two.
    fn rows(&self) -> BTreeMap<u64, Value> {
        let mut rows = BTreeMap::new();
        for text in self.read("out").lines() {
            let row: Value = serde_json::from_str(text).unwrap();
            assert!(rows.insert(row["line"].as_u64().unwrap(), row).is_none(), "{text}");
        }
        rows
    }

    /// The id of each line, with the text of its completion or else the code of its error.
    fn results(&self) -> BTreeMap<u64, (Value, Value)> {
        let result = |(line, row): (u64, Value)| {
            let text = row.pointer("/response/body/choices/0/text");
            (line, (row["custom_id"].clone(), text.unwrap_or(&row["error"]["code"]).clone()))
        };
        self.rows().into_iter().map(result).collect()
    }

    fn start_afresh(&self) {
        fs::remove_file(self.path("out")).unwrap();
    }
}

fn envelope(id: &str, url: &str, body: Value) -> String {
    format!("{}\n", json!({"custom_id": id, "method": "POST", "url": url, "body": body}))
}

/// A line that asks for two letters after its own id.
fn line(id: &str) -> String {
    envelope(id, TEXT, completion(id, 2))
}

/// A response without what differs from one run to the next.
fn lasting(mut json: Value) -> Value {
    const PASSING: [&str; 9] = [
        "id",
        "created",
        "created_at",
        "completed_at",
        "waste",
        "store",
        "prompt_tokens_details",
        "input_tokens_details",
        "cache_read_input_tokens",
    ];
    match &mut json {
        Value::Object(members) => {
            members.retain(|key, _| !PASSING.contains(&key.as_str()));
            members.values_mut().for_each(|value| *value = lasting(value.take()));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| *item = lasting(item.take())),
        _ => {}
    }
    json
}

#[test]
fn each_row_has_what_the_server_answers() {
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["on", "off"]}}});
    let drawn = json!({"n": 2, "temperature": 1, "seed": 5, "logprobs": true, "top_logprobs": 1});
    let turn = json!([{"role": "user", "content": "Hey"}]);
    let requests = [
        ("/v1/messages", json!({"messages": turn, "max_tokens": 3})),
        (CHAT, chat("Hi", 3)),
        (CHAT, with(chat("Ho", 2), drawn)),
        (CHAT, with(chat("Ha", 9), json!({"response_format": schema, "logit_bias": {}}))),
        (TEXT, with(completion("", 2), json!({"prompt": ["ab", "cd"], "echo": true}))),
        ("/v1/responses", json!({"input": "Hm", "max_output_tokens": 3})),
        (CHAT, with(chat("Hi", 3), json!({"n": 0}))),
        ("/v1/messages", json!({"messages": 3, "max_tokens": 3})),
    ];
    let lines = requests.iter().enumerate();
    let lines = lines.map(|(id, (url, body))| envelope(&id.to_string(), url, body.clone()));
    let job = Job::new(lines.collect::<String>());
    let status = job.run();
    assert_eq!((status.answered, status.refused, status.fraction), (6, 2, 1.0));

    let server = Running::start(&job.model, &exact(), Settings::default());
    for ((url, body), (number, row)) in requests.iter().zip(job.rows()) {
        let response = server.client.post(url, body);
        assert_eq!(row["custom_id"], (number - 1).to_string());
        assert_eq!(row["response"]["status_code"], response.status);
        assert_eq!(row["error"].is_null(), response.status == 200);
        assert_eq!(lasting(row["response"]["body"].clone()), lasting(response.json()), "{body}");
    }
}

#[test]
fn lines_wait_in_the_file_while_the_queue_is_full() {
    let switch = json!({"grammar": "root ::= \"on\" | \"off\"", "logit_bias": {}, "max_tokens": 5});
    let body = |id: usize| match id % 3 {
        0 => with(completion("a", 1), switch.clone()),
        _ => with(completion("a", 1), json!({"n": id})),
    };
    let mut job =
        Job::new((1..=7).map(|id| envelope(&id.to_string(), TEXT, body(id))).collect::<String>());
    job.settings = Settings::default().parallel(2).queue(1);
    assert_eq!(job.run().answered, 7);
    let rows = job.rows();
    assert_eq!(rows[&7]["response"]["body"]["choices"].as_array().unwrap().len(), 7);
    assert!(["on", "off"].contains(&job.results()[&6].1.as_str().unwrap()));
}

#[test]
fn shards_are_disjoint_and_even_and_together_give_the_rows_of_the_whole() {
    let lines = ["a", "b", "c", "a", "d", "b"].map(line).join("\n") + "\n{\n\n[]\n";
    let mut job = Job::new(lines);
    job.run();
    let (whole, mut joined) = (job.results(), BTreeMap::new());
    assert_eq!(whole[&11], (json!("b"), json!("duplicate_custom_id")));
    for number in 1..=2 {
        job.start_afresh();
        job.shard = Shard::new(number, 2).unwrap();
        assert_eq!(job.run().lines, 4);
        assert!(
            job.results().into_iter().all(|(line, result)| joined.insert(line, result).is_none())
        );
    }
    assert_eq!(joined, whole);
    assert_eq!([Shard::new(0, 2), Shard::new(3, 2), Shard::new(0, 0)], [None; 3]);
}
