//! A job that may lose and gain ranks: its terms and secret, how to join it, and how to reach it.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::{env, iter};

use bluefog_consensus::{Client, ClientError, Refusal, Status};
use bluefog_control::{Greeting, random_token};
use bluefog_membership::Terms;
use bluefog_tcp::{Secret, bind_everywhere};

use crate::agent::login::quote;
use crate::diagnosis::{Context, Diagnose, Diagnosis, Failure, SystemError};
use crate::options::Options;
use crate::output::print_notice;
use crate::variables::{Environment, SECRET};
use crate::words::{counted, listed};

/// How often a job is asked. Each time, the rank that gets the connection may be a frozen one.
const ATTEMPTS: usize = 3;

/// Why a running job cannot be joined, or asked for its status.
pub enum ContactError {
    NoSecret,
    Unresolved(String, io::Error),
    Unanswered(String, ClientError),
    Refused { refusal: Refusal, wanted: usize, vacancies: usize },
}

impl Diagnose for ContactError {
    fn diagnose(&self) -> Diagnosis {
        match self {
            Self::NoSecret => Diagnosis::new(format!("{SECRET} is not set")).hint(
                "give it the job's secret; the bfrun that opened the job has said what that is",
            ),
            Self::Unresolved(name, error) => {
                Diagnosis::new(format!("cannot find {name}")).cause(error)
            }
            Self::Unanswered(names, error @ ClientError::Unreachable(_)) => {
                Diagnosis::new(format!("no job answers at {names}")).cause(error).hint(
                    "a job takes newcomers at its --port, once its ranks have called bf.init()",
                )
            }
            Self::Unanswered(names, error) => {
                Diagnosis::new(format!("the job at {names} refuses this bfrun")).cause(error)
            }
            Self::Refused { refusal, wanted, vacancies } => {
                let error =
                    Diagnosis::new(format!("cannot add {} to the job", counted(*wanted, "rank")));
                match refusal {
                    Refusal::Full(most) if *vacancies > 0 => error.cause(format!(
                        "it has room for {vacancies} more, since its --max-np is {most}"
                    )),
                    _ => error.cause(refusal),
                }
            }
        }
    }
}

/// As the library reads it.
fn users_secret(environment: &Environment) -> Option<String> {
    Some(environment.text(SECRET)?.trim().to_string()).filter(|secret| !secret.is_empty())
}

/// The addresses of these hosts, and what the first of them that answers says of its job.
pub fn contact(
    names: &[String],
    environment: &Environment,
) -> Result<(Vec<SocketAddr>, Status), ContactError> {
    let secret =
        Secret::from_text(users_secret(environment).ok_or(ContactError::NoSecret)?.as_bytes());
    let (mut addresses, mut unresolved) = (Vec::new(), None);
    for name in names {
        match name.to_socket_addrs() {
            Ok(found) => addresses.extend(found),
            Err(error) => unresolved = Some(ContactError::Unresolved(name.clone(), error)),
        }
    }
    unresolved.filter(|_| addresses.is_empty()).map_or(Ok(()), Err)?;
    let mut attempts =
        iter::repeat_with(|| Client::connect(&addresses, &secret)?.status()).enumerate();
    let is_last = |(index, result): &(usize, Result<_, _>)| {
        index + 1 == ATTEMPTS || !matches!(result, Err(ClientError::Unreachable(_)))
    };
    let (_, status) = attempts.find(is_last).expect("one attempt is the last");
    let status = status.map_err(|error| ContactError::Unanswered(listed(names, ", "), error))?;
    Ok((addresses, status))
}

/// What bfrun will tell its ranks. For `--join`, it first makes sure that the job has room for all.
pub fn greeting(options: &Options, environment: &Environment) -> Result<Greeting, Failure> {
    let (secret, is_open) = (users_secret(environment), options.why_open().is_some());
    let mut greeting = Greeting::default();
    if !options.join.is_empty() {
        let (contacts, Status { state, .. }) = contact(&options.join, environment)?;
        let (wanted, vacancies) = (options.ranks, state.vacancies());
        if let Some(refusal) = Refusal::of(&state, wanted) {
            return Err(ContactError::Refused { refusal, wanted, vacancies }.into());
        }
        (greeting.terms, greeting.contacts) = (Some(state.terms), contacts);
    } else if let Some(min_ranks) = options.min_ranks {
        let port = options.port.or(options.max_ranks.map(|_| 0)).map(free_port).transpose()?;
        let max_ranks = is_open.then(|| options.max_ranks.unwrap_or(options.ranks));
        greeting.terms =
            Some(Terms { min_ranks, max_ranks, port, eviction_ms: Terms::EVICTION_MS });
    }
    if is_open {
        greeting.secret = secret.map_or_else(random_token, Ok).context("draw a secret")?;
    }
    Ok(greeting)
}

/// The ranks share the port, and so would not notice that another job has it. 0 stands for any.
fn free_port(port: u16) -> Result<u16, SystemError> {
    let address = bind_everywhere(port, false).and_then(|socket| socket.local_addr());
    let address = address.context(format!("take newcomers at port {port}"))?;
    Ok(address.as_socket().map_or(port, |address| address.port()))
}

/// The file that holds a drawn secret, for as long as bfrun runs.
pub struct SecretFile(PathBuf);

impl SecretFile {
    fn create(secret: &str) -> io::Result<Self> {
        let path = env::temp_dir().join(format!("bfrun-secret-{}", &random_token()?[..8]));
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let created = Self(path);
        writeln!(file, "{secret}").map(|()| created)
    }
}

impl Drop for SecretFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Says how to join the job through `host`, if this bfrun opens it. Whoever has the secret can run
/// code in the job, so a drawn one is shown only on a terminal, and never goes into a log.
pub fn invite(
    greeting: &Greeting,
    host: &str,
    options: &Options,
    environment: &Environment,
) -> Result<Option<SecretFile>, Failure> {
    let terms = greeting.terms.filter(|_| options.join.is_empty());
    let Some(Terms { port: Some(port), max_ranks: Some(most), .. }) = terms else {
        return Ok(None);
    };
    let is_drawn = users_secret(environment).is_none();
    let file =
        (is_drawn && !io::stderr().is_terminal()).then(|| SecretFile::create(&greeting.secret));
    let file = file.transpose().context("keep the job's secret in a file")?;
    let (condition, setting) = match &file {
        Some(SecretFile(path)) => {
            ("".into(), format!("{SECRET}=$(cat {}) ", quote(path.as_ref()).display()))
        }
        None if is_drawn => ("".into(), format!("{SECRET}={} ", greeting.secret)),
        None => (format!(", with the same {SECRET}"), String::new()),
    };
    let words: Vec<_> =
        options.command.iter().map(|word| quote(word).display().to_string()).collect();
    let address =
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    print_notice(&format!(
        "the job takes up to {most} ranks; to add one, run this on any host{condition}:\n    \
         {setting}bfrun --join {} -np 1 {}",
        quote(address.as_ref()).display(),
        words.join(" "),
    ))?;
    Ok(file)
}
