//! What clients send.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;

use serde_json::{Value, json};
use waste_model::vision::{Picture, Preparation, dimensions};
use waste_server::{Server, Settings};

use crate::edits::Input;
use crate::models::{CONTAINERS, folder, options};
use crate::schemas;

fn bodies() -> [(&'static str, Value); 3] {
    let image = "data:;base64,AAADAAAAAAAAAAAAAQABAAgAfw==";
    let schema = json!({"type": "object", "required": ["k"], "$defs": {"d": {"enum": [1, "a"]}},
        "properties": {"k": {"anyOf": [{"$ref": "#/$defs/d"}, {"type": "string", "maxLength": 2}]}}});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"k\": 1}"}});
    let tools = json!({
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}],
        "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": schema}}],
        "tool_choice": {"function": {"name": "f"}}, "parallel_tool_calls": false, "thinking": false, "max_tokens": 40,
    });
    let chat = json!({
        "messages": [{"role": "user", "name": "n", "content": [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "a"}]}],
        "response_format": {"type": "json_schema", "json_schema": {"strict": false, "schema": schema}},
        "reasoning_effort": "none", "logprobs": true, "top_logprobs": 2, "stream": true, "max_tokens": 4,
    });
    let text = json!({
        "prompt": [1, 2], "images": [], "n": 2, "stop": ["ab"], "echo": true, "max_tokens": 3, "seed": 1,
        "temperature": 1, "top_p": 0.5, "top_k": 9, "presence_penalty": 1, "logit_bias": {"97": 9},
    });
    [("chat/completions", tools), ("chat/completions", chat), ("completions", text)]
}

/// A body gets a reply or a refusal, and never a failure of the engine.
pub fn request(data: &[u8]) {
    static SERVER: LazyLock<SocketAddr> = LazyLock::new(|| {
        let (dir, listener) = (folder(&CONTAINERS[0]), TcpListener::bind("127.0.0.1:0").unwrap());
        let settings = Settings::default().max_tokens(4);
        let server = Server::open(&dir, &options().context(1024), settings, &mut ()).unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || (server.run(listener, || false), dir));
        address
    });
    let (mut input, bodies) = (Input(data), bodies());
    let (path, body) = match bodies.get(input.below(bodies.len() + 1)) {
        Some((path, sound)) => (*path, input.edit(sound)),
        None => ("chat/completions", schemas::request(input).to_string().into_bytes()),
    };
    let mut stream = TcpStream::connect(*SERVER).unwrap();
    let head = format!(
        "POST /v1/{path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();

    // A slow reply is left, as a client may leave it.
    let mut response = Vec::new();
    stream.set_read_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
    let _ = stream.take(4096).read_to_end(&mut response);
    let response = String::from_utf8_lossy(&response);
    assert!(
        !response.starts_with("HTTP/1.1 5") && !response.contains("engine_error"),
        "{response}"
    );
    assert!(data.len() > 1 || !response.starts_with("HTTP/1.1 4"), "{response}");
}

/// A Photoshop file is refused, or read at the size that its header gives.
pub fn psd(data: &[u8]) {
    let mut input = Input(data);
    let [channels, bits, mode] =
        *input.pick(&[[4, 8, 3], [1, 1, 0], [1, 16, 1], [1, 8, 2], [5, 8, 4]]);
    let (rows, row_bytes) = (2 * usize::from(channels), (3 * bits as u16).div_ceil(8) as u8);
    let pixels = match input.pick(&[false, true]) {
        true => {
            [vec![0, 1], [0, 3].repeat(rows), [128, 1u8.wrapping_sub(row_bytes), 9].repeat(rows)]
                .concat()
        }
        false => vec![0; 2 + rows * usize::from(row_bytes)],
    };
    let palette = if mode == 2 { [&[0, 0, 3, 0][..], &[7; 768]].concat() } else { vec![0; 4] };
    let header =
        [&b"8BPS\0\x01\0\0\0\0\0\0\0"[..], &[channels, 0, 0, 0, 2, 0, 0, 0, 3, 0, bits, 0, mode]]
            .concat();
    let file = input.patch(
        &[header, palette, vec![0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0, 2, 255, 255], pixels].concat(),
    );
    let mut preparation = Preparation::default();
    (preparation.patch, preparation.max_patches) = (2, 4);
    match Picture::decode(&file, &preparation, 4 << 20) {
        Ok(picture) => assert_eq!(picture.size(), dimensions(&file).unwrap()),
        Err(error) => assert!(data.len() > 2, "{error}"),
    }
}
