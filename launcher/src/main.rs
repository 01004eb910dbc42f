//! The `bfrun` command.

fn main() -> std::process::ExitCode {
    bluefog_launcher::run(std::env::args_os().skip(1).collect())
}
