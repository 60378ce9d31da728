//! The `waste serve` command.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Result, anyhow};
use waste_model::Model;
use waste_model::format::Manifest;
use waste_server::{Error, Server, Settings};

use super::{conversation, plan};
use crate::args::{Serve, Shared};
use crate::failure::usage;
use crate::observer::ProgressObserver;
use crate::output::notice;
use crate::{interrupt, models};

pub fn serve(args: &Serve) -> Result<()> {
    let (flags, settings) = (&args.shared, settings(args));
    let options = flags.engine.options()?.vision(args.vision);
    if !flags.model.exists() && models::hub_id(&flags.model).is_none() {
        return Err(usage(models::not_found(&flags.model)));
    }
    if args.plan {
        let dir = models::existing(&flags.model)?;
        let plan = Server::plan(&dir, &options, &settings).map_err(unwrap_model_error)?;
        return plan::show(&plan, &Manifest::load(&dir)?, None, None, None, flags);
    }

    // The port is bound first, so that a busy one is reported before a long download or load.
    let host = args.host.trim_start_matches('[').trim_end_matches(']');
    let listener = listen(host, args.port)?;
    let address = listener.local_addr()?;
    if !address.ip().to_canonical().is_loopback() && key(args).is_none() {
        notice(format_args!("warning: anyone who can reach {address} can use it; set --api-key"));
    }
    let dir = models::container(&flags.model, flags)?;
    let open =
        |observer: &mut ProgressObserver| Ok(Server::open(&dir, &options, settings, observer));
    let mut observer = ProgressObserver::new(flags.quiet)?;
    let server = observer.run(open)?.map_err(unwrap_model_error)?;
    observer.announce(server.model());
    if args.vision && !server.model().takes_images() {
        notice("warning: --vision has no effect, since the model takes no images");
    }
    warn_of_unused_defaults(server.model(), flags)?;
    conversation::announce_budget(server.model(), flags);
    if !flags.quiet {
        notice(format_args!("a prompt and its reply may have up to {} tokens", server.context()));
    }

    interrupt::stop_before_termination()?;
    interrupt::allow(|| {
        notice(format_args!("serving {} at http://{address}/v1", server.model_id()));
        notice(format_args!("to chat in a browser, open {}", page_url(address)));
        server.run(listener, || interrupt::check().is_break())
    })?;
    Ok(())
}

fn listen(host: &str, port: u16) -> Result<TcpListener> {
    TcpListener::bind((host, port)).map_err(|cause| {
        let remedy = match cause.kind() {
            ErrorKind::AddrInUse | ErrorKind::PermissionDenied => {
                "--port sets another, and --port 0 takes any that is free"
            }
            _ => "--host takes an address of this machine, such as 127.0.0.1",
        };
        anyhow!("cannot listen on {host} port {port}: {cause}; {remedy}")
    })
}

/// The page's address on this machine. Browsers refuse the addresses that stand for all interfaces.
fn page_url(mut address: SocketAddr) -> String {
    match address.ip().to_canonical() {
        ip if !ip.is_unspecified() => {}
        ip if ip.is_ipv4() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        _ => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    format!("http://{address}/")
}

/// Warns of the defaults for requests that this model has no use for.
pub fn warn_of_unused_defaults(model: &Model, flags: &Shared) -> Result<()> {
    let (tokenizer, reply) = (model.tokenizer()?, &flags.reply);
    if (reply.thinking || reply.thinking_effort.is_some()) && !tokenizer.can_think() {
        notice("warning: --thinking has no effect, since the model has no think channel");
    }
    let is_template = tokenizer.chat().is_ok_and(|chat| chat.is_template());
    if reply.chat_template_kwargs.is_some() && !is_template {
        notice("warning: --chat-template-kwargs is for a chat format that is a Jinja template");
    }
    Ok(())
}

/// Unwraps an error of the model, so that it gets the same hint and exit code as in other commands.
fn unwrap_model_error(error: Error) -> anyhow::Error {
    match error {
        Error::Model(error) => error.into(),
        other => other.into(),
    }
}

fn key(args: &Serve) -> Option<&str> {
    args.api_key.as_deref().filter(|key| !key.trim().is_empty())
}

/// The settings that follow from the options which `serve` and `batch` share.
pub fn request_defaults(flags: &Shared) -> Settings {
    let (reply, sampling) = (&flags.reply, flags.reply.sampling);
    let mut settings = Settings::default()
        .sampling(move |defaults| sampling.apply(defaults))
        .template_variables(reply.chat_template_kwargs.clone().unwrap_or_default())
        .thinking(!flags.reply.no_thinking);
    if let Some(id) = models::served_name(&flags.model) {
        settings = settings.model_id(id);
    }
    if let Some(tokens) = flags.reply.max_tokens {
        settings = settings.max_tokens(tokens);
    }
    if let Some(text) = &reply.system {
        settings = settings.system(text);
    }
    if reply.thinking || reply.thinking_effort.is_some() {
        let effort = reply.thinking_effort.as_ref().and_then(|word| word.parse().ok());
        settings = settings.always_think(effort);
    }
    settings
}

fn settings(args: &Serve) -> Settings {
    let mut settings = request_defaults(&args.shared)
        .allow_local_images(args.allow_local_images)
        .parse_special(args.parse_special)
        .parallel(args.parallel)
        .queue(args.queue)
        .state_limit(args.state_limit)
        .log(!args.shared.quiet);
    if let Some(id) = &args.model_id {
        settings = settings.model_id(id);
    }
    if let Some(key) = key(args) {
        settings = settings.api_key(key);
    }
    if let Some(dir) = &args.state_dir {
        settings = settings.state_dir(dir);
    }
    if let Some(bytes) = args.state_memory {
        settings = settings.state_memory(bytes);
    }
    args.allow_origin.iter().fold(settings, |settings, origin| settings.allow_origin(origin))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_page_s_address_is_one_that_a_browser_opens() {
        for (bound, url) in [
            ("0.0.0.0:8000", "http://127.0.0.1:8000/"),
            ("[::]:8000", "http://[::1]:8000/"),
            ("192.0.2.7:81", "http://192.0.2.7:81/"),
        ] {
            assert_eq!(super::page_url(bound.parse().unwrap()), url);
        }
    }
}
