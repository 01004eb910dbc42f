//! The hosts of the Slurm allocation that bfrun runs in.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;
use std::time::Duration;
use std::{iter, mem};

use super::error::{HostError, Result};
use super::list::Entry;
use crate::process::output_within;
use crate::values::{parse_count, parse_host};
use crate::variables::{Environment, matches};

const NODES: &str = "SLURM_JOB_NODELIST";
const TASKS: &str = "SLURM_TASKS_PER_NODE";
const GPU_REQUESTS: &str =
    "SLURM_GPUS SLURM_GPUS_HET* SLURM_GPUS_PER_TASK* SLURM_NTASKS_PER_GPU* SLURM_STEP_GPUS";

#[derive(Clone)]
pub struct Node {
    /// With its tasks as slots.
    pub entry: Entry,
    /// In a heterogeneous job, the first component that has it.
    pub group: Option<usize>,
}

/// A heterogeneous job has each of Slurm's variables once for each of its components.
fn variable(name: &str, group: Option<usize>) -> String {
    group.map_or(name.into(), |group| format!("{name}_HET_GROUP_{group}"))
}

/// The allocation's nodes. Empty outside an allocation.
pub fn allocation(environment: &Environment) -> Result<Vec<Node>> {
    let has_group = |group: &Option<usize>| environment.get(variable(NODES, *group)).is_some();
    let mut groups: Vec<_> = (0..).map(Some).take_while(has_group).collect();
    groups.extend(
        [None].into_iter().filter(|it| groups.is_empty() && has_group(it)).collect::<Vec<_>>(),
    );
    let (mut nodes, mut places) = (Vec::<Node>::new(), HashMap::new());
    for group in groups {
        for entry in component(environment, group)? {
            let place = *places.entry(entry.name.clone()).or_insert(nodes.len());
            match nodes.get_mut(place) {
                Some(node) => node.entry.slots += entry.slots,
                None => nodes.push(Node { entry, group }),
            }
        }
    }
    Ok(nodes)
}

fn component(environment: &Environment, group: Option<usize>) -> Result<Vec<Entry>> {
    let [nodes, tasks] = [NODES, TASKS].map(|name| variable(name, group));
    let text = |name: &str| environment.text(name).unwrap_or_default();
    let unreadable = |name: &str| HostError::Slurm { variable: name.into(), value: text(name) };
    let names = expand_nodes(&text(&nodes)).ok_or_else(|| unreadable(&nodes))?;
    let tasks = match environment.text(&tasks) {
        Some(counts) => expand_tasks(&counts).ok_or_else(|| unreadable(&tasks))?,
        None => Vec::new(),
    };
    // Inside a step, the counts cover only that step's nodes.
    let tasks = if tasks.len() == names.len() { tasks } else { vec![1; names.len()] };
    Ok(iter::zip(names, tasks).map(|(name, slots)| Entry { name, user: None, slots }).collect())
}

/// If bfrun was typed in the shell of an `srun --pty`, how many GPUs that one task has.
pub fn own_gpus(environment: &Environment) -> Option<usize> {
    let gpus = environment.get("SLURM_PTY_PORT").and(environment.text("SLURM_STEP_GPUS"))?;
    Some(gpus.split(',').count())
}

/// How many GPUs there are in a value of [`gpus`].
pub fn count(gres: &str) -> usize {
    gres.split(',').filter_map(|item| item.rsplit(':').next()?.parse::<usize>().ok()).sum()
}

/// Each node's GPUs, as `srun --gres` takes them, if a step on that node has to ask for them.
///
/// A step inherits the job's request. For one task on one node, `--gpus-per-task` would then give
/// too few, and `--gpus` be refused. Should Slurm not answer, the checks show either.
pub fn gpus(nodes: &[Node], environment: &Environment, limit: Duration) -> HashMap<String, String> {
    let must_ask = environment.0.keys().any(|name| matches(name, GPU_REQUESTS));
    let groups: BTreeSet<_> = nodes.iter().map(|node| node.group).filter(|_| must_ask).collect();
    let ask = |group| {
        let job = environment.text(&variable("SLURM_JOB_ID", group))?;
        let mut scontrol = Command::new("scontrol");
        let details =
            output_within(scontrol.args(["--details", "show", "job", &job]), limit).ok()?;
        Some(gpus_of(&job, &details))
    };
    // The first component of a node wins.
    groups.into_iter().rev().filter_map(ask).flatten().collect()
}

/// The id of an array's last task, and of a first component, also stands for all the others.
fn gpus_of(job: &str, details: &str) -> Vec<(String, String)> {
    let start = format!("JobId={job} ");
    let lines = details.lines().skip_while(|line| !line.starts_with(&start)).skip(1);
    lines.take_while(|line| !line.starts_with("JobId=")).filter_map(gpus_in).flatten().collect()
}

/// A line such as `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,3),nic:1(IDX:0)`.
fn gpus_in(line: &str) -> Option<impl Iterator<Item = (String, String)> + use<>> {
    let (nodes, rest) = line.trim_start().strip_prefix("Nodes=")?.split_once(' ')?;
    let items = rest.split_once("GRES=")?.1.split([',', '(', ' ']);
    let gpus = items.filter(|item| item.starts_with("gpu:")).collect::<Vec<_>>().join(",");
    let nodes = expand_nodes(nodes).filter(|_| !gpus.is_empty())?;
    Some(nodes.into_iter().zip(iter::repeat(gpus)))
}

/// Under `srun -n 4 bfrun ...`, each of the four would fill the whole allocation.
pub fn refuse_copies(environment: &Environment) -> Result<()> {
    let copies = environment.text("SLURM_STEP_NUM_TASKS").and_then(|text| text.parse().ok());
    // With `srun --pty`, only one task has the terminal at which bfrun was typed.
    match copies.filter(|_| environment.get("SLURM_PTY_PORT").is_none()) {
        Some(copies @ 2..) => Err(HostError::Copies(copies)),
        _ => Ok(()),
    }
}

/// Shares out the ranks in proportion to the slots: exactly, if there are as many of both.
pub fn share(entries: &mut [Entry], ranks: usize) {
    let total: usize = entries.iter().map(|entry| entry.slots).sum();
    let (mut slots, mut placed) = (0, 0);
    for entry in entries {
        slots += entry.slots;
        entry.slots = (ranks * slots).div_ceil(total) - placed;
        placed += entry.slots;
    }
}

/// `gpu_[08-09],big` is `gpu_08`, `gpu_09` and `big`. The `hostlist-parser` crate refuses the `_`.
fn expand_nodes(mut nodes: &str) -> Option<Vec<String>> {
    let (mut names, mut stems) = (Vec::new(), vec![String::new()]);
    loop {
        let (text, rest) = nodes.split_at(nodes.find(['[', ',']).unwrap_or(nodes.len()));
        stems.iter_mut().for_each(|stem| stem.push_str(text));
        if let Some(rest) = rest.strip_prefix('[') {
            let ranges;
            (ranges, nodes) = rest.split_once(']')?;
            let numbers = ranges.split(',').map(expand_range).collect::<Option<Vec<_>>>()?.concat();
            let extend = |stem| numbers.iter().map(move |number| format!("{stem}{number}"));
            stems = stems.iter().flat_map(extend).collect();
            continue;
        }
        names.extend(mem::replace(&mut stems, vec![String::new()]));
        match rest.strip_prefix(',') {
            Some(rest) => nodes = rest,
            None => return names.iter().map(|name| parse_host(name).ok()).collect(),
        }
    }
}

fn expand_range(range: &str) -> Option<Vec<String>> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (width, numbers) = (first.len(), first.parse::<u64>().ok()?..=last.parse().ok()?);
    let is_plausible = numbers.end().checked_sub(*numbers.start())? <= u16::MAX.into();
    is_plausible.then(|| numbers.map(|number| format!("{number:0width$}")).collect())
}

/// `2(x3),1` is 2, 2, 2 and 1.
fn expand_tasks(tasks: &str) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for item in tasks.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, times) = repeated.unwrap_or((item, "1"));
        counts.extend(iter::repeat_n(parse_count(count).ok()?, parse_count(times).ok()?));
    }
    Some(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(nodes: &str, tasks: &str, ranks: usize) -> String {
        let nodes = allocation(&Environment::of(&[(NODES, nodes), (TASKS, tasks)])).unwrap();
        let mut entries: Vec<_> = nodes.into_iter().map(|node| node.entry).collect();
        share(&mut entries, ranks);
        let entries: Vec<_> =
            entries.iter().map(|it| format!("{}*{}", it.name, it.slots)).collect();
        entries.join(" ")
    }

    #[test]
    fn nodes_keep_their_order_padding_and_tasks() {
        assert_eq!(placed("z[09-10,7],a-b.c", "2(x3),1", 7), "z09*2 z10*2 z7*2 a-b.c*1");
        assert_eq!(placed("r[1-2]n[9-10]", "1(x4)", 4), "r1n9*1 r1n10*1 r2n9*1 r2n10*1");
        assert_eq!(placed("gpu_[001-002]", "3,1", 4), "gpu_001*3 gpu_002*1");
    }

    #[test]
    fn other_numbers_of_ranks_are_spread() {
        assert_eq!(placed("n[1-2]", "64(x2)", 8), "n1*4 n2*4");
        assert_eq!(placed("n[1-2]", "1(x2)", 7), "n1*4 n2*3");
        assert_eq!(placed("n[1-2]", "4", 1), "n1*1 n2*0");
    }

    #[test]
    fn only_gpus_are_taken_from_a_jobs_details() {
        let read = |line| gpus_in(line).map(|nodes| format!("{:?}", Vec::from_iter(nodes)));
        let line = "  Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a:2(IDX:0,3),nic:1,gpu:b:1(IDX:1)";
        let expected = r#"[("n1", "gpu:a:2,gpu:b:1"), ("n2", "gpu:a:2,gpu:b:1")]"#;
        assert_eq!(read(line), Some(expected.into()));
        assert_eq!(read("  Nodes=n3 CPU_IDs=0 Mem=0 GRES="), None);
        assert_eq!(read("  JOB_GRES=gpu:6"), None);
    }

    #[test]
    fn the_last_task_of_an_array_reads_only_its_own_record() {
        let record = |job, gpus| {
            format!("JobId={job} ArrayJobId=7\n  Nodes=n CPU_IDs=0 GRES=gpu:{gpus}\n\n")
        };
        let details = [record(71, 1), record(7, 2), record(8, 3)].concat();
        assert_eq!(gpus_of("7", &details), [("n".into(), "gpu:2".into())]);
    }

    #[test]
    fn unreadable_variables_are_refused() {
        for (nodes, tasks) in
            [("n[1-", "1"), ("n[2-1]", "1"), ("-n", "1"), ("n", "2(x"), ("n", "0")]
        {
            assert!(allocation(&Environment::of(&[(NODES, nodes), (TASKS, tasks)])).is_err());
        }
    }
}
