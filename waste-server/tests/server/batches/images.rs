//! Lines with images.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use waste_model::testing;
use waste_server::Settings;

use super::{Job, envelope};
use crate::cached;
use crate::support::*;

#[test]
fn lines_share_an_image_that_is_the_same_and_never_another() {
    // The text before the image is long enough to be shared, and all placeholders are alike.
    let about = |salt| {
        let file = BASE64_STANDARD.encode(testing::bitmap([60, 40], salt));
        let parts = json!([
            {"type": "text", "text": "Look at this picture."},
            {"type": "image_url", "image_url": {"url": format!("data:image/x-tga;base64,{file}")}},
        ]);
        with(
            chat("", 2),
            json!({"messages": [{"role": "user", "content": parts}], "logprobs": true}),
        )
    };
    let bodies = [about(1), about(2), about(1), about(1)];
    let lines =
        bodies.iter().enumerate().map(|(id, body)| envelope(&id.to_string(), CHAT, body.clone()));
    let mut job = Job::new(lines.collect::<String>());
    // Some pass then ends inside an image.
    (job.model, job.options) = (testing::vision_container(), exact().vision(true).chunk(5));
    job.run();

    let rows = job.rows();
    let last = &rows[&4]["response"]["body"];
    assert_eq!(last["usage"]["prompt_tokens"], cached(last));
    let answers = [1, 2, 3, 4].map(|line| &rows[&line]["response"]["body"]["choices"]);
    assert_ne!(answers[0], answers[1]);
    let server = Running::start(&job.model, &job.options, Settings::default());
    for (answer, body) in answers.into_iter().zip(&bodies) {
        assert_eq!(*answer, server.client.ask(CHAT, body)["choices"]);
    }
}
