use proptest::prelude::*;

use super::*;

fn read(file: impl AsRef<[u8]>) -> String {
    let show = |Entry { name, user, slots }| {
        format!("{}{name}*{slots}", user.map_or(String::new(), |user| user + "@"))
    };
    parse_file(file.as_ref()).unwrap().into_iter().map(show).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_form_of_a_line() {
    for (line, expected) in [
        ("a", "a*1"),
        ("a:4", "a*4"),
        ("\ta \t4 # slots=9", "a*4"),
        ("a slots=4 max_slots=8", "a*4"),
        ("a Max-Slots= 8 SLOTS = 4", "a*4"),
        ("a max_slots=8", "a*8"),
        ("a\u{a0}slots=2#", "a*2"),
        ("me@a.example.org:2", "me@a.example.org*2"),
        ("me@corp@10.0.0.1 3", "me@corp@10.0.0.1*3"),
        ("FD00:0::1:4", "fd00::1:4*1"),
        ("me@[fd00::1]:4", "me@fd00::1*4"),
        ("fe80::1%eth0 slots=2", "fe80::1%eth0*2"),
    ] {
        assert_eq!(read(line), expected, "{line}");
    }
}

#[test]
fn repeats_add_up_under_any_line_end_and_encoding() {
    let lines = ["# caf\u{e9}", "b", "", "a:2", "B slots=3", "a"];
    for end in ["\n", "\r\n", "\r", "\r\r\n"] {
        let text = format!("\u{feff}{}", lines.join(end));
        assert_eq!(read(&text), "b*4 a*3");
        for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(read(text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()), "b*4 a*3");
        }
        assert_eq!(parse_file(format!("{text}{end}?").as_bytes()).unwrap_err().number, 7);
    }
    assert_eq!(read(b"a # caf\xe9\n"), "a*1");
    assert_eq!(read("\u{feff}a\r\n\u{feff}b\r\n\x1a"), "a*1 b*1");
}

#[test]
fn anything_else_is_refused_with_its_line() {
    for (line, reason) in [
        ("-oProxyCommand", "a host name cannot start with '-'"),
        ("me@-b", "a host name cannot start with '-'"),
        ("-l@b", "a user name cannot start with '-'"),
        ("@b", "a user name is missing"),
        (":4", "a host name is missing"),
        ("b;id", "a host name cannot contain ';'"),
        ("b,c", "a host name cannot contain ','"),
        ("slots=4", "a host name cannot contain '='"),
        ("4", "a number is not a host name"),
        ("b c", "\"c\" is not a number of slots"),
        ("b:", "\"\" is not a number of slots"),
        ("b slots=0", "\"0\" is not a number of slots"),
        ("b slots=2.5", "\"2.5\" is not a number of slots"),
        ("b:2 slots=2", "slots is given twice"),
        ("b gpus=2", "\"gpus\" is neither"),
        ("b slots=4 max_slots=2", "max_slots is less than slots"),
        ("[b]:2", "\"b\" is not an IPv6 address"),
        ("[::1]2", "\"2\" follows the address"),
        ("me@a", "this host is listed before, with another user"),
    ] {
        let refused = parse_file(format!("a\n\n{line}\n").as_bytes()).unwrap_err();
        assert_eq!((refused.number, &refused.text[..]), (3, line));
        assert!(refused.reason.starts_with(reason), "{line}: {}", refused.reason);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(ProptestConfig::default().cases * 20))]

    #[test]
    fn whatever_is_accepted_is_one_harmless_word(text in r"([-a1:@%#=\[\] \n;$'é]|slots|::){0,12}") {
        for entry in parse_file(text.as_bytes()).unwrap_or_default() {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-:%@".contains(c);
            for word in entry.user.iter().chain([&entry.name]) {
                prop_assert!(!word.is_empty() && !word.starts_with('-') && word.chars().all(is_plain));
            }
            prop_assert!(entry.slots >= 1);
        }
    }

    #[test]
    fn any_bytes_give_hosts_or_a_refusal_that_names_a_line(
        mark in prop::sample::select(vec![&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]),
        parts in prop::collection::vec(prop_oneof![
            prop::collection::vec(any::<u8>(), 0..4),
            r"([-a1:@%#=\[\] \r\n]|slots|max_slots|::|[0-9]{5,22}){0,6}".prop_map(String::into_bytes),
        ], 0..8),
    ) {
        let file = [mark, &parts.concat()].concat();
        match parse_file(&file) {
            Ok(entries) => prop_assert!(entries.iter().all(|it| (1..1 << 24).contains(&it.slots))),
            Err(refusal) => prop_assert!((1..=file.len()).contains(&refusal.number)),
        }
    }
}
