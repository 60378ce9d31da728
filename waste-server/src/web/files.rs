//! The files of the page, which are built into the program.

use sha2::{Digest, Sha256};

/// The file that is the page itself.
pub(crate) const INDEX: &str = "index.html";

/// Makes a row of each path under `page/`.
macro_rules! files {
    ($($path:literal),* $(,)?) => {
        &[$(PageFile { path: $path, bytes: include_bytes!(concat!("../../page/", $path)) }),*]
    };
}

const FILES: &[PageFile] = files![
    "icon.svg",
    "index.html",
    "src/advice.js",
    "src/api.js",
    "src/attachments.js",
    "src/conversations.js",
    "src/database.js",
    "src/dom.js",
    "src/drafts.js",
    "src/export.js",
    "src/follower.js",
    "src/forgetting.js",
    "src/format.js",
    "src/key.js",
    "src/main.js",
    "src/messages.js",
    "src/preferences.js",
    "src/rates.js",
    "src/replies.js",
    "src/request.js",
    "src/route.js",
    "src/server.js",
    "src/settings.js",
    "src/styles/base.css",
    "src/styles/composer.css",
    "src/styles/dialogs.css",
    "src/styles/engine.css",
    "src/styles/layout.css",
    "src/styles/markdown.css",
    "src/styles/thread.css",
    "src/views/composer.js",
    "src/views/connection.js",
    "src/views/copy.js",
    "src/views/engine.js",
    "src/views/files.js",
    "src/views/header.js",
    "src/views/map.js",
    "src/views/markdown.js",
    "src/views/notice.js",
    "src/views/question.js",
    "src/views/reply.js",
    "src/views/settings.js",
    "src/views/sidebar.js",
    "src/views/textarea.js",
    "src/views/thread.js",
    "src/views/versions.js",
    "vendor/dompurify-LICENSE-MPL.txt",
    "vendor/dompurify-LICENSE.txt",
    "vendor/dompurify.js",
    "vendor/marked-LICENSE.txt",
    "vendor/marked.js",
];

/// One file of the page.
pub(crate) struct PageFile {
    path: &'static str,
    pub bytes: &'static [u8],
}

impl PageFile {
    /// The file at this `path` under `page/`, if it is built in.
    pub fn find(path: &str) -> Option<&'static Self> {
        FILES.iter().find(|file| file.path == path)
    }

    /// Its media type. Whatever is not known, such as a licence, is plain text.
    pub fn content_type(&self) -> &'static str {
        match self.path.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("js" | "mjs") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            Some("png") => "image/png",
            _ => "text/plain; charset=utf-8",
        }
    }

    /// An entity tag, in its quotes, that changes whenever the content does.
    pub fn etag(&self) -> String {
        let digest = Sha256::digest(self.bytes);
        let start = digest[..16].try_into().expect("a digest has 32 bytes");
        format!("\"{:032x}\"", u128::from_be_bytes(start))
    }
}
