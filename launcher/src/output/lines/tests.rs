use proptest::prelude::*;

use super::*;

struct Screen {
    lines: Lines,
    now: Instant,
    text: String,
}

fn source(rank: usize) -> Source {
    Source { rank: Some(rank), stream: Stream::Stdout }
}

impl Screen {
    fn new() -> Self {
        Self { lines: Lines::default(), now: Instant::now(), text: String::new() }
    }

    fn write(&mut self, rank: usize, text: &str) -> &mut Self {
        self.lines.write(self.now, source(rank), text.as_bytes());
        self.wait(Duration::ZERO)
    }

    fn close(&mut self, rank: usize) -> &mut Self {
        self.lines.close(self.now, source(rank));
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, time: Duration) -> &mut Self {
        self.now += time;
        self.text += str::from_utf8(&self.lines.poll_output(self.now)).unwrap();
        self
    }
}

#[test]
fn only_rank_0_shows_an_unfinished_line() {
    let mut screen = Screen::new();
    screen.write(1, "one").write(0, "name? ");
    assert_eq!(screen.lines.poll_deadline(), Some(screen.now + SHOW_AFTER));
    assert_eq!(screen.wait(MAX_WAIT * 9).text, "name? ");
    assert_eq!(screen.lines.poll_deadline(), None);
}

#[test]
fn lines_wait_for_an_open_one() {
    let mut screen = Screen::new();
    screen.write(0, "a").wait(SHOW_AFTER).write(1, "other\n");
    assert_eq!(screen.text, "a");
    assert_eq!(screen.write(0, "b\n").text, "ab\nother\n");
}

#[test]
fn a_line_that_stays_open_is_broken_and_later_shown_whole() {
    let mut screen = Screen::new();
    screen.write(0, "a").wait(SHOW_AFTER).write(1, "other\n");
    assert_eq!(screen.wait(MAX_WAIT).write(0, "b\n").text, "a\nother\nab\n");
}

#[test]
fn an_answered_prompt_holds_nothing_up() {
    let mut screen = Screen::new();
    screen.write(0, "? ").wait(SHOW_AFTER).write(1, "other\n");
    screen.lines.echo_newline();
    assert_eq!(screen.write(0, "ok\n").text, "? other\nok\n");
}

#[test]
fn a_bar_is_live_and_gives_way_at_once() {
    let mut screen = Screen::new();
    screen.write(1, "\r1%\r2%").wait(SHOW_AFTER);
    assert_eq!(screen.write(2, "log\n").text, "\r1%\r2%\nlog\n");
    assert_eq!(screen.write(1, "\n").text, "\r1%\r2%\nlog\n\r2%\n");
}

#[test]
fn bars_share_a_line() {
    let mut screen = Screen::new();
    screen.write(0, "\ra").write(1, "\rb").wait(SHOW_AFTER);
    assert_eq!(screen.text, "\ra\rb");
}

#[test]
fn last_lines_without_a_newline_stay_apart() {
    let mut screen = Screen::new();
    screen.write(0, "a").wait(SHOW_AFTER);
    screen.write(1, "b").write(2, "c").close(1).close(0);
    assert_eq!(screen.close(2).text, "a\nb\nc");
}

proptest! {
    #[test]
    fn one_writer_is_unchanged(
        rank in 0..2usize,
        writes in prop::collection::vec(("[ab\r\n]{0,4}", 0..200u64), 0..30),
    ) {
        let mut screen = Screen::new();
        for (text, pause) in &writes {
            screen.write(rank, text).wait(Duration::from_millis(*pause));
        }
        let expected: String = writes.into_iter().map(|(text, _)| text).collect();
        prop_assert_eq!(&screen.close(rank).text, &expected);
    }

    #[test]
    fn each_rank_keeps_its_lines_and_their_order(
        writes in prop::collection::vec((0..3usize, 1..4usize, any::<bool>(), 0..120u64), 0..40),
    ) {
        let mut screen = Screen::new();
        let mut expected = [const { String::new() }; 3];
        for (rank, length, ends, pause) in writes {
            let text = rank.to_string().repeat(length) + if ends { "\n" } else { "" };
            screen.write(rank, &text).wait(Duration::from_millis(pause));
            expected[rank] += &text;
        }
        screen.close(1).close(0).close(2);
        for (rank, expected) in expected.iter().enumerate() {
            let own = screen.text.lines().filter(|line| line.contains(&rank.to_string()));
            prop_assert_eq!(own.collect::<Vec<_>>(), expected.lines().collect::<Vec<_>>());
        }
    }
}
