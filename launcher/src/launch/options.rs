//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, CommandFactory, Parser};

use crate::error::{Error, Result};

/// Bluefog's long flags with one dash, which clap would read as groups of short ones.
const SINGLE_DASH: [(&str, &str); 1] = [("-np", "--num-proc")];
/// Open MPI counts a host's ranks in 16 bits.
const MAX_RANKS: usize = 65_535;

/// Starts N copies of COMMAND as the ranks of one job, and supervises them.
#[derive(Debug, Parser)]
#[command(
    name = "bfrun",
    version,
    no_binary_name = true,
    disable_version_flag = true,
    args_override_self = true,
    override_usage = "bfrun -np N [OPTIONS] COMMAND..."
)]
pub struct Options {
    /// The number of ranks (also -np N)
    #[arg(long = "num-proc", value_name = "N", value_parser = parse_ranks)]
    #[arg(allow_negative_numbers = true)]
    pub ranks: usize,
    /// More flags for mpirun, split as a shell would
    #[arg(long, value_name = "FLAGS", value_parser = split_flags, allow_hyphen_values = true)]
    pub extra_mpi_flags: Option<Words>,
    /// Use the Open MPI whose mpirun is FOLDER/bin/mpirun
    #[arg(long, value_name = "FOLDER")]
    pub prefix: Option<PathBuf>,
    /// Set BLUEFOG_TIMELINE for the ranks
    #[arg(long, value_name = "FILE")]
    pub timeline_filename: Option<OsString>,
    /// Print what would be started, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print what is started, to stderr
    #[arg(long)]
    pub verbose: bool,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    /// What each rank runs; everything from here on is passed unchanged
    #[arg(required = true)]
    pub command: Vec<OsString>,
}

/// Under this name clap takes the list as one value.
type Words = Vec<String>;

pub enum Request {
    Launch(Options),
    /// Help or the version.
    Print(String),
}

pub fn parse(arguments: Vec<OsString>) -> Result<Request> {
    match Options::try_parse_from(normalize(arguments)) {
        Ok(options) => Ok(Request::Launch(options)),
        Err(text) if !text.use_stderr() => Ok(Request::Print(text.to_string())),
        Err(error) => {
            let text = error.to_string();
            let summary = text.trim_start_matches("error: ").split("\n\n").next();
            let words: Vec<_> = summary.unwrap_or_default().split_whitespace().collect();
            Err(Error::Usage(words.join(" ")))
        }
    }
}

/// Gives single-dash flags their second dash, and puts `--` before the command.
fn normalize(arguments: Vec<OsString>) -> Vec<OsString> {
    let mut rest = arguments.into_iter().peekable();
    let mut normal = Vec::new();
    let is_flag = |word: &OsString| word.as_encoded_bytes().starts_with(b"-") && word != "--";
    while let Some(flag) = rest.next_if(is_flag) {
        let flag = respell(flag);
        let value = takes_value(&flag).then(|| rest.next()).flatten();
        normal.push(flag);
        normal.extend(value);
    }
    rest.next_if(|word| word == "--");
    if rest.peek().is_some() {
        normal.push("--".into());
    }
    normal.extend(rest);
    normal
}

fn respell(flag: OsString) -> OsString {
    let respelled = SINGLE_DASH.iter().find_map(|(old, new)| {
        let value = flag.to_str()?.strip_prefix(old)?;
        (value.is_empty() || value.starts_with('=')).then(|| format!("{new}{value}").into())
    });
    respelled.unwrap_or(flag)
}

fn takes_value(flag: &OsString) -> bool {
    let command = Options::command();
    let mut valued = (command.get_arguments()).filter(|option| option.get_action().takes_values());
    valued.any(|option| {
        let long = option.get_long().map(|long| format!("--{long}"));
        let short = option.get_short().map(|short| format!("-{short}"));
        long.iter().chain(&short).any(|name| flag == name.as_str())
    })
}

fn parse_ranks(text: &str) -> std::result::Result<usize, String> {
    let ranks = text.parse().ok();
    ranks
        .filter(|ranks| (1..=MAX_RANKS).contains(ranks))
        .ok_or_else(|| format!("expected a whole number from 1 to {MAX_RANKS}"))
}

fn split_flags(text: &str) -> std::result::Result<Words, &'static str> {
    shlex::split(text).ok_or("a quote or an escape is left open")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn options(line: &str) -> Options {
        let words = shlex::split(line).unwrap();
        match parse(words.into_iter().map(Into::into).collect()).unwrap() {
            Request::Launch(options) => options,
            Request::Print(text) => panic!("printed {text}"),
        }
    }

    #[test]
    fn the_number_of_ranks_has_four_spellings() {
        for flag in ["-np 3", "-np=3", "--num-proc 3", "--num-proc=3"] {
            assert_eq!(options(&format!("{flag} true")).ranks, 3);
        }
    }

    #[test]
    fn flags_after_the_command_belong_to_it() {
        let options = options("-np 2 python -np 5 -- --verbose '' -v");
        assert_eq!((options.ranks, options.verbose), (2, false));
        let expected = ["python", "-np", "5", "--", "--verbose", "", "-v"];
        assert_eq!(options.command, expected);
    }

    #[test]
    fn a_double_dash_may_precede_the_command() {
        assert_eq!(options("-np 2 -- -odd").command, ["-odd"]);
    }

    #[test]
    fn a_value_is_neither_a_flag_nor_the_command() {
        let options = options(r#"--extra-mpi-flags "-np -x 'A=b c'" --prefix here -np 1 true"#);
        assert_eq!(options.extra_mpi_flags.unwrap(), ["-np", "-x", "A=b c"]);
        assert_eq!(options.command, ["true"]);
    }
}
