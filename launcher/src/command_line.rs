//! Parses the command line, after rewriting Bluefog's spellings of flags into ones that clap takes.

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use crate::diagnosis::Failure;
use crate::options::{DoctorOptions, Options, ReportOptions, StatusOptions, UsageError};
use crate::report::ReportError;

/// Bluefog's long flags with one dash, which clap would read as groups of short ones.
const SINGLE_DASH: [(&str, &str); 2] = [("-np", "--num-proc"), ("-hostfile", "--hostfile")];

pub enum Subcommand {
    Launch(Options),
    Doctor(DoctorOptions),
    Report(ReportOptions),
    Status(StatusOptions),
    /// Help or the version.
    Print(String),
}

pub fn parse(arguments: Vec<OsString>) -> Result<Subcommand, Failure> {
    let is_report = arguments.first().is_some_and(|first| first == "report");
    let parsed = match arguments.split_first() {
        Some((first, rest)) if first == "doctor" => {
            DoctorOptions::try_parse_from(normalize(rest.into())).map(Subcommand::Doctor)
        }
        Some((first, rest)) if first == "status" => {
            StatusOptions::try_parse_from(rest).map(Subcommand::Status)
        }
        Some((_, rest)) if is_report => ReportOptions::try_parse_from(rest).map(Subcommand::Report),
        _ => Options::try_parse_from(normalize(arguments)).map(Subcommand::Launch),
    };
    match parsed {
        Ok(Subcommand::Launch(options)) => match options.conflict() {
            Some(conflict) => Err(UsageError(conflict).into()),
            None => Ok(Subcommand::Launch(options)),
        },
        Ok(parsed) => Ok(parsed),
        Err(text) if !text.use_stderr() => Ok(Subcommand::Print(text.to_string())),
        Err(error) => {
            let text = error.to_string();
            let summary = text.trim_start_matches("error: ").split("\n\n").next();
            let words: Vec<_> = summary.unwrap_or_default().split_whitespace().collect();
            let text = words.join(" ");
            Err(if is_report { ReportError::Usage(text).into() } else { UsageError(text).into() })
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

/// The options of a launch with this command line.
#[cfg(test)]
pub fn options(line: &str) -> Options {
    match parse(shlex::split(line).unwrap().into_iter().map(Into::into).collect()) {
        Ok(Subcommand::Launch(options)) => options,
        _ => panic!("{line} is not a launch"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn bluefogs_flags_are_understood_and_can_be_passed_on() {
        let flags = "-p 2222 -i 'a key' --ssh-user me --network-interface eth0,10.0.0.0/8 \
            --use-infiniband --prefix /mpi --check-timeout 5";
        let first = options(&format!("-np 1 {flags} true")).cluster;
        let passed = first.access_flags().join("' '".as_ref()).into_string().unwrap();
        let second = options(&format!("-np 1 '{passed}' true")).cluster;
        assert_eq!(format!("{first:?}"), format!("{second:?}"));
        assert_eq!(options("-np 1 -hostfile f true").cluster.hostfile, Some("f".into()));
        assert_eq!(options("-np 1 -H a:2,b --hosts c true").cluster.hosts, ["a:2,b", "c"]);
    }

    #[test]
    fn a_double_dash_may_precede_the_command() {
        assert_eq!(options("-np 2 -- -odd").command, ["-odd"]);
    }

    #[test]
    fn a_value_is_neither_a_flag_nor_the_command() {
        let options = options(r#"--extra-mpi-flags "-p -x 'A=b c'" --prefix here -np 1 true"#);
        assert_eq!(options.extra_mpi_flags.unwrap(), ["-p", "-x", "A=b c"]);
        assert_eq!(options.command, ["true"]);
    }
}
