//! Short names, addresses and suggestions.

use std::collections::BTreeSet;

use waste_convert::{CatalogueEntry, resolve_name};

fn resolve(text: &str) -> Result<String, String> {
    let found = resolve_name(text, Some("https://mirror.example/hub/"));
    found.map(|id| id.to_string()).map_err(|error| error.to_string())
}

#[test]
fn each_name_means_its_own_entry() {
    let all = CatalogueEntry::all();
    for entry in all {
        let id = entry.id();
        for text in [entry.name(), &entry.name().to_uppercase(), id.name()] {
            assert_eq!(resolve(text), Ok(id.to_string()), "{text}");
        }
        assert_eq!(CatalogueEntry::of(&id).unwrap().name(), entry.name());
    }
    assert_eq!(BTreeSet::from_iter(all.iter().map(CatalogueEntry::name)).len(), all.len());
}

#[test]
fn a_name_without_a_size_is_the_smallest() {
    for (text, id) in [
        ("gpt-oss", "openai/gpt-oss-20b"),
        ("Qwen3:Latest", "Qwen/Qwen3-30B-A3B"),
        ("qwen3.5", "Qwen/Qwen3.5-35B-A3B"),
        (" qwen3-next\r\n", "Qwen/Qwen3-Next-80B-A3B-Instruct"),
        ("kimi-k3:latest", "moonshotai/Kimi-K3"),
        ("gpt-oss:120b@refs/pr/7", "openai/gpt-oss-120b@refs/pr/7"),
    ] {
        assert_eq!(resolve(text).as_deref(), Ok(id), "{text}");
    }
}

#[test]
fn an_address_gives_its_model_and_revision() {
    for (text, id) in [
        ("https://huggingface.co/A/B", "A/B"),
        ("HTTP://WWW.HuggingFace.co/A/B/", "A/B"),
        ("huggingface.co/A/B?library=transformers", "A/B"),
        ("hf.co/A/B#usage", "A/B"),
        ("hf://A/B", "A/B"),
        ("hf://models/A/B@v2", "A/B@v2"),
        (" https://hf.co/A/B.git\n", "A/B"),
        ("https://hf.co/A/B/tree/main", "A/B"),
        ("https://hf.co/A/B/tree/v1.5/?not-for-all-audiences=true", "A/B@v1.5"),
        ("https://hf.co/A/B/tree/refs%2Fpr%2F7", "A/B@refs/pr/7"),
        ("https://hf.co/A/B/blob/refs/pr/7/config.json", "A/B@refs/pr/7"),
        ("https://hf.co/A/B/blob/main/docs/README.md", "A/B"),
        ("https://hf.co/A/B/resolve/0a1b/config.json?download=true", "A/B@0a1b"),
        ("https://hf.co/A/B/commit/0a1b", "A/B@0a1b"),
        ("https://hf.co/A/B/discussions/3", "A/B"),
        ("https://mirror.example/hub/A/B/tree/v2", "A/B@v2"),
        // This is an id, whose owner is named like the hub.
        ("hf.co/A", "hf.co/A"),
    ] {
        assert_eq!(resolve(text).as_deref(), Ok(id), "{text}");
    }
}

#[test]
fn any_other_address_is_refused() {
    for (text, reason) in [
        ("https://example.com/A/B?token=secret", "not on the Hugging Face hub"),
        ("https://huggingface.co.example.com/A/B", "not on the Hugging Face hub"),
        ("https://huggingface.co@example.com/A/B", "not on the Hugging Face hub"),
        ("https://mirror.example/hubs/A/B", "not on the Hugging Face hub"),
        ("ftp://huggingface.co/A/B", "not on the Hugging Face hub"),
        ("https://huggingface.co", "not the page of a model"),
        ("https://huggingface.co/A", "not the page of a model"),
        ("https://huggingface.co/datasets/A/B", "not the page of a model"),
        ("https://hf.co/A/../B", "not the page of a model"),
        ("https://hf.co/A/B/tree/%2E%2E", "not the page of a model"),
        ("hf.co/A/B:Q4_K_M", "not the page of a model"),
        ("https://hf.co/A/B/tree/main/original", "a folder inside"),
    ] {
        let message = resolve(text).unwrap_err();
        assert!(message.contains(reason) && !message.contains("secret"), "{text}: {message}");
    }
}

#[test]
fn a_typo_is_answered_with_the_nearest_name() {
    for (text, expected) in [
        ("qwen3-nxet:80b", Some("qwen3-next:80b")),
        ("qwen3-next-80b", Some("qwen3-next:80b")),
        ("qwen3:8b", Some("qwen3:30b")),
        ("gptoss:120b", Some("gpt-oss:120b")),
        ("Granit", Some("granite:1b")),
        ("granite3.1-moe:1b", Some("granite:1b")),
        ("deepseek-r1:671b", Some("deepseek-r1")),
        ("kimi_k3", Some("kimi-k3")),
        ("openai/gpt-os-20b", Some("gpt-oss:20b")),
        ("Qwen/Qwen3-30B-A3B-Base", None),
        ("llama3:8b", None),
        ("model", None),
        ("模型", None),
        ("", None),
    ] {
        assert_eq!(CatalogueEntry::nearest(text).map(CatalogueEntry::name), expected, "{text}");
    }
    assert!(resolve("gptoss").unwrap_err().ends_with("did you mean gpt-oss:20b?"));
}
