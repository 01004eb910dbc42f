//! The page's pictures, in SVG and tables. Colours come from `page.css`.

use std::f64::consts::TAU;

use bluefog_trace::Rank;
use maud::{Markup, html};

use super::figures::{duration, size};
use super::record::{PHASES, Phases};
use super::summary::Edges;

/// The columns of a strip.
const COLUMNS: usize = 240;
/// The most rows of a matrix, and the most that have room for numbers.
const MOST_ROWS: usize = 64;
const MOST_ROWS_IN_FULL: usize = 8;
/// The most edges of a graph that have room for labels.
const MOST_LABELS: usize = 12;
const MOST_POINTS: usize = 2000;

fn round(coordinate: f64) -> String {
    format!("{coordinate:.1}")
}

/// How a rank spent each moment. A stretch is given by its end, and `length` is the whole run's.
pub fn strip(stretches: impl Iterator<Item = (f64, Phases)>, length: f64) -> Markup {
    let (mut columns, width) = ([Phases::default(); COLUMNS], length / COLUMNS as f64);
    for (end, phases) in stretches {
        let total: f64 = phases.iter().sum();
        let (from, to) = ((end - total) / width, end / width);
        let touched = columns.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize);
        for (index, column) in touched.filter(|_| total > 0.0) {
            let overlap = to.min(index as f64 + 1.0) - from.max(index as f64);
            column.iter_mut().zip(phases).for_each(|(share, it)| *share += overlap * it / total);
        }
    }
    let outline = |top: usize| {
        let heights = columns.map(|it| (100.0 - 100.0 * it[..=top].iter().sum::<f64>()) as u8);
        let steps = heights.chunk_by(u8::eq).map(|run| format!("V{}h{}", run[0], run.len()));
        format!("M0 100{}V100z", steps.collect::<String>())
    };
    html! {
        svg.strip viewBox={ "0 0 " (COLUMNS) " 100" } preserveAspectRatio="none" {
            @for (index, phase) in PHASES.iter().enumerate().rev() {
                path class=(phase) d=(outline(index)) {}
            }
        }
    }
}

/// The ranks in a circle. `class` says how to draw each.
pub fn graph(ranks: usize, bytes: &Edges, class: impl Fn(Rank) -> &'static str) -> Markup {
    const RADIUS: f64 = 165.0;
    const NODE: f64 = 15.0;
    let place = |rank: Rank| {
        let (sin, cos) = (TAU * rank as f64 / ranks as f64).sin_cos();
        (RADIUS * sin, -RADIUS * cos)
    };
    let heaviest = bytes.values().copied().fold(0.0, f64::max);
    // An edge bends to its left, so that the two directions lie apart. This gives the point that
    // is `along` of the way from its sender, and `aside` from the straight line.
    let point = |(from, to): (Rank, Rank), along: fn(f64) -> f64, aside: f64| {
        let ((x, y), end) = (place(from), place(to));
        let length = (end.0 - x).hypot(end.1 - y);
        let (dx, dy, along) = ((end.0 - x) / length, (end.1 - y) / length, along(length));
        [x + dx * along + dy * aside, y + dy * along - dx * aside].map(round)
    };
    let curve = |edge| {
        let from = point(edge, |_| NODE, 4.0).join(" ");
        let bend = point(edge, |length| length / 2.0, 30.0).join(" ");
        format!("M{from}Q{bend} {}", point(edge, |length| length - NODE - 9.0, 7.0).join(" "))
    };
    html! {
        svg.graph viewBox="-200 -190 400 380" {
            marker #arrow viewBox="0 -5 10 10" refX="2" orient="auto" markerUnits="userSpaceOnUse"
                markerWidth="11" markerHeight="11" { path d="M0 -5L10 0L0 5z" {} }
            @for (&edge, &bytes) in bytes {
                @let share = bytes / heaviest;
                path.edge d=(curve(edge)) stroke-width=(round(0.6 + 3.4 * share))
                    opacity=(round(0.3 + 0.7 * share)) {
                    title { (edge.0) " → " (edge.1) ": " (size(bytes)) }
                }
            }
            @for (&edge, &value) in bytes.iter().filter(|_| bytes.len() <= MOST_LABELS) {
                @let [x, y] = point(edge, |length| 0.3 * length, 17.0);
                text.label x=(x) y=(y) { (size(value)) }
            }
            @for rank in 0..ranks {
                @let (x, y) = place(rank);
                g class={ "node " (class(rank)) } {
                    circle cx=(round(x)) cy=(round(y)) r=(NODE) {}
                    text x=(round(x)) y=(round(y)) { (rank) }
                }
            }
        }
    }
}

/// A row for each rank that an edge leaves. In a large job a row sums up several.
pub fn matrix(ranks: usize, edges: &Edges, corner: &str, spell: fn(f64) -> String) -> Markup {
    let block = ranks.div_ceil(MOST_ROWS);
    let rows = ranks.div_ceil(block);
    let mut cells = vec![vec![0.0; rows]; rows];
    edges.iter().for_each(|(&(from, to), value)| cells[from / block][to / block] += value);
    let largest = cells.iter().flatten().copied().fold(0.0, f64::max);
    let name = |row: usize| match block {
        1 => row.to_string(),
        _ => format!("{}–{}", row * block, ranks.min((row + 1) * block) - 1),
    };
    let is_in_full = rows <= MOST_ROWS_IN_FULL;
    let heading = |row: usize| {
        let is_shown = row.is_multiple_of(rows.div_ceil(MOST_ROWS_IN_FULL));
        html! { th { @if is_shown { (row * block) } } }
    };
    html! {
        table.matrix.dense[!is_in_full] style={ "--rows:" (rows) } {
            caption { (corner) }
            tr { th {} @for column in 0..rows { (heading(column)) } }
            @for (row, values) in cells.iter().enumerate() {
                tr {
                    (heading(row))
                    @for (column, &value) in values.iter().enumerate() {
                        @if value > 0.0 {
                            td style=(format!("--heat:{:.2}", 0.08 + 0.62 * value / largest))
                                title={ (name(row)) " → " (name(column)) ": " (spell(value)) } {
                                @if is_in_full { (spell(value)) }
                            }
                        } @else { td {} }
                    }
                }
            }
        }
    }
}

/// Values over the run, on a logarithmic scale. Zeros lie on the floor, and crosses at the top
/// stand for what is not finite.
pub fn curve(points: &[(f64, Option<f64>)], length: f64) -> Markup {
    const WIDTH: f64 = 900.0;
    const HEIGHT: f64 = 130.0;
    let powers = || points.iter().filter_map(|it| it.1).filter(|&it| it > 0.0).map(f64::log10);
    let low = powers().reduce(f64::min).unwrap_or(0.0).floor();
    let high = powers().fold(low + 1.0, f64::max).ceil();
    let x = |time: f64| round(WIDTH * time / length);
    let y = |power: f64| round(HEIGHT * (high - power.max(low)) / (high - low));
    let shown = || points.iter().rev().step_by(points.len().div_ceil(MOST_POINTS).max(1));
    let line = shown().filter_map(|it| Some(format!("{},{} ", x(it.0), y(it.1?.log10()))));
    html! {
        svg.curve viewBox="-50 -10 980 165" {
            @for power in (low as i32..=high as i32).step_by((high - low) as usize / 6 + 1) {
                @let y = y(power.into());
                line x2=(WIDTH) y1=(y) y2=(y) {}
                text.left x="-8" y=(y) { "1e" (power) }
            }
            @for time in (0..=5).map(|fifth| length * f64::from(fifth) / 5.0) {
                text x=(x(time)) y=(HEIGHT + 16.0) { (duration(time)) }
            }
            polyline points=(line.collect::<String>()) {}
            @for &(time, value) in shown() {
                @if let Some(value) = value {
                    circle cx=(x(time)) cy=(y(value.log10())) r="2.5" {
                        title { (format!("{value:.3e} at {}", duration(time))) }
                    }
                } @else { text.lost x=(x(time)) { "×" title { "not finite" } } }
            }
        }
    }
}
