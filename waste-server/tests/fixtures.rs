//! The server against the reference's logits for images, and with the makers' chat templates.

#[path = "support/agent.rs"]
mod agent;
#[path = "fixtures/agents.rs"]
mod agents;
#[expect(dead_code, reason = "the other tests use the rest")]
mod support;

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use support::*;
use waste_model::Distribution;
use waste_server::Settings;

#[test]
fn images_give_the_reference_s_scores_whatever_the_chunk() {
    let dir = PathBuf::from(std::env::var_os("WASTE_FIXTURES").unwrap()).join("generated/tiny-k3");
    let read = |name: String| fs::read(dir.join("vision").join(name)).unwrap();
    for chunk in [1, 7, 20, 0] {
        let options = exact().vision(true).chunk(chunk);
        let server = Running::start(dir.join("container-vq3r"), &options, Settings::default());
        for name in ["rgb", "rgba", "large", "wide-rgba"] {
            let url = format!(
                "data:image/png;base64,{}",
                BASE64_STANDARD.encode(read(format!("{name}.png")))
            );
            let request = json!({"prompt": "Describe this image", "images": [url], "max_tokens": 1, "logprobs": 20});
            let reply = server.client.ask(TEXT, &request);
            let found = reply["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap();

            let bytes = read(format!("{name}-logits-container-vq3r.f32"));
            let logits: Vec<_> =
                bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
            let expected = Distribution::new(&logits);
            assert_eq!(found.len(), 20);
            for (score, id) in found.values().zip(expected.likeliest(20)) {
                assert!(
                    (score.as_f64().unwrap() - expected.log_probability(id)).abs() < 5e-4,
                    "{name}"
                );
            }
        }
    }
}
