//! Scenarios that run the built binary against scripted servers on loopback.

mod support;

mod advice;
mod blame;
mod commands;
mod config;
mod crashes;
mod damage;
mod dane;
mod delivery;
mod durability;
mod endings;
mod environment;
mod extensions;
mod far_hops;
mod faults;
mod graph;
mod health;
mod history;
mod hooks;
mod hops;
mod http;
mod import;
mod import_safety;
mod intake;
mod life;
mod limits;
mod manual;
mod mta_sts;
mod mx;
mod oauth;
mod providers;
mod reload;
mod repairs;
mod reports;
mod routing;
mod rule_recipes;
mod rules;
mod secretless;
mod secure_inbound;
mod secure_outbound;
mod sendmail;
mod sloppy_clients;
mod stalls;
mod upgrades;

// These need other programs, and run with `cargo test -- --ignored`.
mod browser;
mod browser_actions;
mod browser_views;
mod cluster;
mod differential;
mod import_differential;
mod interop;
mod packages;
mod postgres;
