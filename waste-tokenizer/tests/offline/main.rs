//! Tests on small vocabularies that they build themselves.

mod adapter;
mod built_in;
mod chat_json;
mod damage;
mod dialects;
mod encoding;
mod histories;
mod jinja;
mod nesting;
mod odd_histories;
mod replies;
mod requests;
mod support;
mod tokenizer_json;
