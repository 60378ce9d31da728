//! Setting up the HTTP client, and working with URLs.

use std::sync::Arc;

use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::HubOptions;

/// A client that follows no redirect and takes no status as an error.
pub(super) fn agent(options: &HubOptions) -> Result<Agent, &'static str> {
    if !cpu_runs_tls() {
        return Err("this CPU lacks instructions that the TLS library needs; download the \
                    checkpoint with another tool and convert its folder");
    }
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls_graviola::default_provider()))
        .build();
    let timeout = Some(options.stall_timeout);
    let config = Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("waste/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(2 * options.connections.clamp(1, 64))
        .max_idle_connections_per_host(options.connections.clamp(1, 64))
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_per_read(timeout)
        .timeout_per_write(timeout);
    Ok(config.build().new_agent())
}

/// Whether the CPU has the instructions that the TLS provider needs. It panics without them.
fn cpu_runs_tls() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        has!("aes") && has!("pclmulqdq") && has!("bmi1") && has!("adx") && has!("avx2")
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        has!("aes") && has!("sha2")
    }
}

/// `scheme://authority` of an HTTP or HTTPS address.
pub(super) fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    Some(format!("{scheme}://{}", uri.authority()?))
}

/// Where a `Location` header at `url` leads, unless that is from HTTPS to plain HTTP.
pub(super) fn follow(url: &str, location: &str) -> Option<String> {
    let here = origin(url)?;
    let target = if origin(location).is_some() {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{}{location}", here.split_once("//")?.0)
    } else if location.starts_with('/') {
        format!("{here}{location}")
    } else {
        format!("{}/{location}", url.split('?').next()?.rsplit_once('/')?.0)
    };
    (origin(&target)?.starts_with("https:") || here.starts_with("http:")).then_some(target)
}

/// Percent-encodes one segment of a path.
pub(super) fn escape(segment: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}
