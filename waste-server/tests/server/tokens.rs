//! `/tokenize`, `/detokenize` and `/tokenizer_info`.

use serde_json::json;

use crate::support::*;
use crate::tiny_with_fixed_context;

#[test]
fn text_becomes_tokens_and_comes_back_in_both_spellings() {
    let server = tiny_with_fixed_context();
    let tokenize = |request| server.client.ask("/tokenize", &request);
    let detokenize = |tokens| server.client.ask("/detokenize", &json!({"tokens": tokens}));
    // It is longer than the context, and its characters straddle the parts of the answer.
    for text in [String::new(), "\"é\\\n".repeat(1000)] {
        let found = tokenize(json!({"prompt": text, "add_special_tokens": false}));
        let expected = json!({"count": text.len(), "max_model_len": 4096,
            "tokens": text.as_bytes(), "token_strs": null});
        assert_eq!(found, expected);
        assert_eq!(tokenize(json!({"content": text})), expected);
        assert_eq!(detokenize(json!(text.as_bytes())), json!({"content": text, "prompt": text}));
    }
    assert_eq!(detokenize(json!([97, 195]))["content"], "a\u{fffd}");
    let found = tokenize(json!({"content": "aé", "with_pieces": true, "return_token_strs": true}));
    let pieces =
        json!([{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]);
    assert_eq!(found["tokens"], pieces);
    assert_eq!(found["token_strs"], json!(["a", "bytes:\\xc3", "bytes:\\xa9"]));

    // This is how lm-evaluation-harness finds the id that ends a text.
    let eos = server.client.get("/tokenizer_info").json()["eos_token"].take();
    assert_eq!(tokenize(json!({"prompt": eos}))["tokens"], json!([316]));
    assert_eq!(tokenize(json!({"prompt": eos, "parse_special": false}))["count"], 14);

    let request = chat("<|sep|> stays text", 2);
    let prompt = tokenize(request.clone())["tokens"].take();
    let reply = server.client.ask(CHAT, &request);
    let same = server.client.ask(TEXT, &with(completion("", 2), json!({"prompt": prompt})));
    assert_eq!(same["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens"]);
    assert_eq!(same["choices"][0]["text"], reply["choices"][0]["message"]["content"]);

    for (path, request, param) in [
        ("/tokenize", json!({}), "prompt"),
        ("/tokenize", json!({"content": [1]}), "content"),
        ("/tokenize", json!({"messages": []}), "messages"),
        ("/detokenize", json!({}), "tokens"),
        ("/detokenize", json!({"tokens": [-1]}), "tokens"),
        ("/detokenize", json!({"tokens": [320]}), "tokens"),
    ] {
        let response = server.client.post(path, &request);
        assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!(param)));
    }
}
