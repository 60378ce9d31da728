//! A server with a GPU. `WASTE_TEST_GPU` names the adapter, and without any these tests are skipped.

use serde_json::json;
use waste_model::format::synth::Shape;
use waste_model::testing::{gpu_name, pretend_card};
use waste_model::{GpuChoice, Options};
use waste_server::{Server, Settings};

use crate::support::*;

fn on_gpu() -> Option<Options> {
    Some(exact().gpu(GpuChoice::Named(gpu_name(std::env::var("WASTE_TEST_GPU").ok())?)))
}

#[test]
fn a_reply_is_that_of_the_cpu_and_the_metrics_count_the_products() {
    let (Some(options), dir) = (on_gpu(), container(Shape::TinyGranite)) else { return };
    let request = json!({ "prompt": "a prompt of more than sixteen tokens", "max_tokens": 6, "temperature": 0, "logit_bias": letters() });
    let [(gpu, with), (cpu, without)] = [options, exact()].map(|options| {
        let server = Running::start(&dir, &options, Settings::default());
        let reply = server.client.post("/v1/completions", &request).json();
        (
            reply["choices"][0]["text"].as_str().unwrap().to_owned(),
            server.client.get("/metrics").text(),
        )
    });
    assert!(gpu == cpu && gpu.len() == 6);
    assert!(with.contains("\nwaste_gpu_in_use 1\n") && without.contains("\nwaste_gpu_in_use 0\n"));
    let idle = "\nwaste_gpu_products_total 0\n";
    assert!(!with.contains(idle) && without.contains(idle));
}

#[test]
fn a_card_that_fails_to_start_leaves_the_limits_of_a_server_without_one() {
    let (Some(options), dir) = (on_gpu(), container(Shape::TinyGranite)) else { return };
    let card = pretend_card(options, true);
    let budget = Server::plan(&dir, &card, &Settings::default()).unwrap().floor_bytes;
    let [failed, cpu] = [card, exact()].map(|options| {
        Server::open(&dir, &options.budget(budget), Settings::default(), &mut ()).unwrap()
    });
    assert!(failed.model().plan().gpu.is_none());
    assert_eq!(failed.context(), cpu.context());
}
