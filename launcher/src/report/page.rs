//! The HTML page. It has no script and loads nothing, and maud escapes all text that goes into it.

use bluefog_trace::Ending;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts;
use super::figures::{duration, size};
use super::record::{Label, PHASES, Record};
use super::summary::{Edges, Summary};

/// Beyond this many ranks a circle has no room, and the matrix stands alone.
const MOST_NODES: usize = 32;
const MOST_EDGES: usize = 1000;
const MOST_ACTIVITIES: usize = 20;
const MOST_UNFINISHED: usize = 3;

pub fn render(title: &str, summary: &Summary) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) small { (summary.overview()) } }
                p #verdict { (summary.verdict()) }
                @for notice in &summary.notices { p.notice { (notice) } }
                (membership(summary))
                (endings(summary))
                (time(summary))
                div.columns { (traffic(summary)) (waits(summary)) }
                (consensus(summary))
                (activities(summary))
                (clocks(summary))
            }
        }
    }
}

fn endings(summary: &Summary) -> Markup {
    let losses = summary.changes.iter().filter_map(|it| Some((it, it.loss.as_ref()?)));
    let mut rows = Vec::from_iter(losses.map(|(it, reason)| {
        (it.rank, it.time, html! { td.lost { "Lost: " (reason) } }, summary.member_lost_in(it))
    }));
    for member in summary.members.iter().filter(|it| it.record.ending != Some(Ending::Finished)) {
        let cause = match member.record.ending {
            Some(_) => "It raised an exception, or exited with an error code.",
            None => "Its timeline stops: it was killed, or is still running.",
        };
        if !rows.iter().any(|row| row.3.is_some_and(|lost| std::ptr::eq(lost, member))) {
            let end = summary.since_start(member, member.record.end);
            rows.push((member.rank, end, html! { td { (cause) } }, Some(member)));
        }
    }
    rows.sort_by_key(|row| row.0);
    html! {
        @if rows.is_empty() { p { "No rank is known to have been lost." } } @else {
            section #losses {
                h2 { "Ranks that did not finish" }
                table.prose {
                    tr { th { "Rank" } th { "At" } th { "What happened" } th { "Unfinished" } }
                    @for (rank, time, cause, member) in rows {
                        tr {
                            td { (rank) } td { (duration(time)) } (cause)
                            td { @if let Some(member) = member { (unfinished(&member.record)) } }
                        }
                    }
                }
            }
        }
    }
}

/// Only for a job that has had newcomers. For any other, `endings` says all.
fn membership(summary: &Summary) -> Markup {
    html! {
        @if summary.changes.iter().any(|it| it.loss.is_none()) {
            section #members {
                h2 { "Arrivals and losses" }
                table.prose {
                    tr { th { "At" } th { "Rank" } th { "What happened" } }
                    @for change in &summary.changes {
                        tr {
                            td { (duration(change.time)) } td { (change.rank) }
                            @if let Some(reason) = &change.loss { td.lost { "Lost: " (reason) } }
                            @else { td { "Joined" } }
                        }
                    }
                }
            }
        }
    }
}

fn unfinished(record: &Record) -> Markup {
    html! {
        @for (start, names) in record.unfinished.values().take(MOST_UNFINISHED) {
            div { (label(names)) " for " (duration(record.end - start)) }
        }
        @if record.unfinished.len() > MOST_UNFINISHED {
            "and " (record.unfinished.len() - MOST_UNFINISHED) " more"
        }
    }
}

fn label((activity, tensor): &Label) -> Markup {
    html! { bdi { (activity) } @if !tensor.is_empty() { " " bdi.tensor { (tensor) } } }
}

fn time(summary: &Summary) -> Markup {
    let slowest = summary.slowest().map(|it| it.0);
    html! {
        section #time {
            h2 { "Each rank's time" }
            table {
                tr {
                    th { "Rank" }
                    th.wide { "From 0 to " (duration(summary.length)) }
                    @for phase in PHASES { th.phase { i class=(phase) {} (phase) } }
                    th { "Calls" }
                }
                @for member in &summary.members {
                    @let Record { phases, stretches, calls, .. } = &member.record;
                    @let aligned = stretches.iter().map(|it| (summary.since_start(member, it.0), it.1));
                    @let total = phases.iter().sum::<f64>().max(1.0);
                    tr.slowest[slowest == Some(member.rank)] {
                        td { (member.rank) }
                        td { (charts::strip(aligned, summary.length)) }
                        @for &time in phases {
                            td { (duration(time)) " " small { (format!("{:.0}%", 100.0 * time / total)) } }
                        }
                        td { (calls) }
                    }
                }
            }
        }
    }
}

fn traffic(summary: &Summary) -> Markup {
    let slowest = summary.slowest().map(|it| it.0);
    let class = |rank| match summary.is_lost(rank) {
        true => "lost",
        false if slowest == Some(rank) => "slowest",
        false => "",
    };
    html! {
        section #traffic {
            h2 { "The graph that was used" }
            @if summary.size <= MOST_NODES { (charts::graph(summary.size, &summary.bytes, class)) }
            (edge_list(&summary.bytes, ["From", "To", "Bytes"], |bytes| format!("{bytes:.0}")))
        }
        section #bytes {
            h2 { "Bytes on each edge" }
            (charts::matrix(summary.size, &summary.bytes, "Each row sent to each column", size))
        }
    }
}

fn waits(summary: &Summary) -> Markup {
    let seconds = |time: f64| format!("{:.6}", time / 1e6);
    html! {
        section #waits {
            h2 { "Who waited for whom" }
            (charts::matrix(summary.size, &summary.waits, "Each row waited for each column", duration))
            (edge_list(&summary.waits, ["Rank", "Waited for", "Seconds"], seconds))
        }
    }
}

fn edge_list(edges: &Edges, headings: [&str; 3], spell: fn(f64) -> String) -> Markup {
    let mut sorted = Vec::from_iter(edges);
    sorted.sort_by(|a, b| b.1.total_cmp(a.1));
    html! {
        details {
            summary { "Exact figures" (shortened(MOST_EDGES, edges.len())) }
            table {
                tr { @for heading in headings { th { (heading) } } }
                @for (&(from, to), &value) in sorted.into_iter().take(MOST_EDGES) {
                    tr { td { (from) } td { (to) } td { (spell(value)) } }
                }
            }
        }
    }
}

fn shortened(shown: usize, all: usize) -> Markup {
    html! { @if all > shown { small { " the " (shown) " largest of " (all) } } }
}

fn consensus(summary: &Summary) -> Markup {
    let points = summary.consensus();
    html! {
        section #consensus {
            h2 { "Consensus distance" }
            @if let Some(&(_, last)) = points.last() {
                (charts::curve(&points, summary.length))
                p { "The last was " (last.map_or("not finite".into(), |it| format!("{it:.3e}"))) "." }
            } @else {
                p { "None was recorded. Each call of " code { "bf.consensus_distance" } " on a PyTorch model adds a point." }
            }
        }
    }
}

fn activities(summary: &Summary) -> Markup {
    let totals = summary.activities();
    html! {
        section #activities {
            h2 { "Activities, over all ranks" (shortened(MOST_ACTIVITIES, totals.len())) }
            table {
                tr { th.wide { "Name" } th { "Count" } th { "Total" } th { "Mean" } th { "Longest" } }
                @for (names, total) in totals.into_iter().take(MOST_ACTIVITIES) {
                    tr {
                        td.wide { (label(names)) }
                        td { (total.count) }
                        @for time in [total.time, total.time / total.count as f64, total.longest] {
                            td { (duration(time)) }
                        }
                    }
                }
            }
        }
    }
}

fn clocks(summary: &Summary) -> Markup {
    html! {
        section #clocks {
            h2 { "Clocks" }
            table.prose {
                tr { th { "Rank" } th { "Host" } th { "Moved at the start" } th { "At the end" } th { "Within" } }
                @for member in &summary.members {
                    tr {
                        td { (member.rank) }
                        td { bdi { (member.source.header.host) } }
                        @for time in [member.source.start, member.record.end] {
                            td { (duration(member.clock.offset(time))) }
                        }
                        td { (member.clock.uncertainty.map_or("unknown: no call ties it to the first".into(), duration)) }
                    }
                }
            }
        }
    }
}
