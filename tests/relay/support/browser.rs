//! Headless Chromium, driven over WebDriver.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::*;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PATIENCE, free_port, until, web};

pub struct Browser {
    driver: Child,
    url: String,
    _profile: TempDir,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";
    pub const RIGHT: &str = "\u{e014}";

    pub async fn start() -> Self {
        let (port, profile) = (free_port(), TempDir::new().unwrap());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
        let driver = command.spawn().expect("chromedriver is not installed");
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server";
        let mut args: Vec<String> = flags.split(' ').map(str::to_owned).collect();
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        args.push(format!("--user-data-dir={}", profile.path().display()));
        args.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));

        let mut browser = Self { driver, url: format!("http://127.0.0.1:{port}"), _profile: profile };
        until("chromedriver", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        let wanted = json!({
            "goog:chromeOptions": { "args": args },
            "goog:loggingPrefs": { "browser": "SEVERE" },
            "unhandledPromptBehavior": "ignore",
        });
        let session = browser.must("session", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.url += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn open(&self, url: &str) {
        self.must("url", json!({ "url": url })).await;
    }

    /// `scheme` is `light` or `dark`.
    pub async fn emulate(&self, (width, height): (u32, u32), scheme: &str) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600 });
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let media = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.devtools("Emulation.setEmulatedMedia", media).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.must("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    /// Waits until the element that `selector` names shows `text`.
    pub async fn sees(&self, selector: &str, text: &str) {
        let query = format!("document.querySelector({selector:?})?.innerText");
        keep_trying(async || {
            let shown = self.evaluate(&query).await;
            shown.as_str().filter(|shown| shown.contains(text)).map(drop).ok_or(format!("{text:?} in {shown}"))
        })
        .await;
    }

    /// The page may redraw between finding and clicking, so both are tried until they work.
    pub async fn click(&self, xpath: &str) {
        keep_trying(async || {
            let found = self.post("element", json!({ "using": "xpath", "value": xpath })).await?;
            let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.post(&format!("element/{id}/click"), json!({})).await.map(drop)
        })
        .await;
    }

    /// Two clicks on one spot, as a hand makes them.
    pub async fn double_click(&self, xpath: &str) {
        let middle = format!(
            "(node => (node.scrollIntoView({{block: 'center'}}), node.getBoundingClientRect()))\
             (document.evaluate({xpath:?}, document, null, 9).singleNodeValue)"
        );
        let spot = self.evaluate(&middle).await;
        let [x, y] = ["x", "y"].map(|axis| spot[axis].as_f64().unwrap() as u64 + 8);
        let [down, up] = ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let steps = json!([{ "type": "pointerMove", "x": x, "y": y }, down, up, { "type": "pause", "duration": 250 }, down, up]);
        self.must("actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] })).await;
    }

    /// Waits for a question, and gives its text.
    pub async fn question(&self) -> String {
        let mut text = String::new();
        keep_trying(async || {
            let answer: Value =
                web().get(format!("{}/alert/text", self.url)).send().await.unwrap().json().await.unwrap();
            text = answer["value"].as_str().ok_or("a question")?.into();
            Ok(())
        })
        .await;
        text
    }

    /// Waits until `expression` is true.
    pub async fn finds(&self, expression: &str) {
        keep_trying(async || if self.evaluate(expression).await == true { Ok(()) } else { Err(expression.into()) })
            .await;
    }

    /// `step` is `back` or `refresh`.
    pub async fn navigate(&self, step: &str) {
        self.must(step, json!({})).await;
    }

    pub async fn press(&self, keys: &[&str]) {
        let stroke = |key: char| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let strokes: Vec<Value> = keys.concat().chars().flat_map(stroke).collect();
        self.must("actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] })).await;
    }

    /// `answer` is `accept` or `dismiss`.
    pub async fn answer(&self, answer: &str) {
        keep_trying(async || self.post(&format!("alert/{answer}"), json!({})).await.map(drop)).await;
    }

    /// Goes `depth` frames down from the page, each time into the first, and waits until that frame shows `text`.
    pub async fn enter_frames(&self, depth: usize, text: &str) {
        keep_trying(async || {
            self.post("frame", json!({ "id": null })).await?;
            for _ in 0..depth {
                self.post("frame", json!({ "id": 0 })).await?;
            }
            let shown =
                self.post("execute/sync", json!({ "script": "return document.body.innerText", "args": [] })).await?;
            shown.as_str().filter(|shown| shown.contains(text)).map(drop).ok_or(format!("{text:?} in {shown}"))
        })
        .await;
    }

    /// Script errors and refusals by the content security policy, but not requests that failed.
    pub async fn errors(&self) -> Vec<Value> {
        let log = self.must("se/log", json!({ "type": "browser" })).await;
        log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").cloned().collect()
    }

    /// Saves it under target/tmp, for a person to look at.
    pub async fn screenshot(&self, name: &str) {
        let picture = self.devtools("Page.captureScreenshot", json!({})).await;
        let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), bytes).unwrap();
    }

    async fn devtools(&self, command: &str, params: Value) -> Value {
        self.must("goog/cdp/execute", json!({ "cmd": command, "params": params })).await
    }

    async fn must(&self, path: &str, body: Value) -> Value {
        self.post(path, body).await.unwrap()
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        let response = web().post(format!("{}/{path}", self.url)).json(&body).send().await.unwrap();
        let is_ok = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if is_ok { Ok(value) } else { Err(format!("{path}: {}", value["message"])) }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}

async fn keep_trying(mut attempt: impl AsyncFnMut() -> Result<(), String>) {
    let started = Instant::now();
    while let Err(problem) = attempt().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {problem}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
