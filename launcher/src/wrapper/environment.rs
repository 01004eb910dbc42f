//! A rank's environment: that of its host's program, and the variables that say which rank it is.

use bluefog_control::{ADDRESS, Client, RANK};

use crate::protocol::Program;
use crate::variables::{Environment, matches};

/// torchrun's variables, each with the one of Open MPI's that says the same.
const ALIASES: [(&str, &str); 6] = [
    ("RANK", RANK),
    ("ROLE_RANK", RANK),
    ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("ROLE_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
];

/// `ours` is the wrapper's own.
pub fn of_rank(program: &Program, ours: &Environment, client: &Client) -> Environment {
    let mut ranks = Environment(program.variables.iter().cloned().collect());
    let inherited = ours.0.iter().filter(|(name, _)| matches(name, &program.inherited));
    ranks.0.extend(inherited.map(|(name, value)| (name.clone(), value.clone())));
    ranks.set(ADDRESS, &client.name);
    ranks.set(RANK, client.number.to_string());
    if let Some(host) = &program.ranks {
        let local_rank = (client.number - host.start).to_string();
        ranks.set("OMPI_COMM_WORLD_LOCAL_RANK", &local_rank);
        ranks.set("OMPI_COMM_WORLD_NODE_RANK", &local_rank);
        ranks.set("OMPI_COMM_WORLD_LOCAL_SIZE", host.len().to_string());
    }
    for (name, source) in ALIASES {
        ranks.set(name, ranks.get(source).cloned().unwrap_or_default());
    }
    ranks
}
