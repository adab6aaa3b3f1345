use std::io::{self, Read};
use std::path::Path;

use super::Dockerfile;

fn faulty_lines(text: impl AsRef<[u8]>) -> Vec<usize> {
    let error = Dockerfile::parse(text).err();
    error.iter().flat_map(crate::Error::problems).map(|problem| problem.line.unwrap()).collect()
}

fn samples() -> Vec<(String, Vec<u8>, bool, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/dockerfiles");
    let table = std::fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let sample = |row: &str| {
        let [name, verdict, lines] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("bad row: {row}") };
        (name.to_owned(), std::fs::read(folder.join(name)).unwrap(), verdict == "accept", lines.to_owned())
    };
    table.lines().skip(1).map(sample).collect()
}

#[test]
fn every_sample_gets_its_verdict_and_lines() {
    let samples = samples();
    assert_eq!(samples.len(), 47);
    for (name, text, accepted, lines) in samples {
        let found = faulty_lines(&text);
        assert_eq!(found.is_empty(), accepted, "{name}: {:?}", Dockerfile::parse(&text));
        if lines != "-" {
            assert_eq!(found.iter().map(usize::to_string).collect::<Vec<_>>().join(","), lines, "{name}");
        }
    }
}

#[test]
fn a_bom_and_crlf_change_no_verdict() {
    for (name, text, ..) in samples() {
        let clean = String::from_utf8(text).unwrap().replace(['\r', '\u{feff}'], "");
        let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(faulty_lines(&saved), faulty_lines(&clean), "{name}");
    }
}

#[test]
fn ways_around_the_rules_are_refused() {
    for body in [
        "RUN --device=vendor.example/gpu true",
        "RUN --network=HOST true",
        "RUN --network=$NET true",
        "RUN --net\\work=host true",
        "RUN --network=none --network=host true",
        "RUN --mount=type=ssh true",
        "RUN --mount=type=cache,TYPE=secret,id=a true",
        "RUN --mount=type=$KIND,target=/a true",
        "RUN --mount=type=bind,from=a,from=,target=/a true",
        "RUN --mount='type=cache,\"type=secret\",id=a' true",
        "RUN --mount=type=tmpfs,target=/à--network=host true",
        "COPY --from= a b",
        "COPY --from a b",
        "COPY --from=${NOTHING} a b",
        "COPY -- --from=a b c",
        "COPY <<EOF /a\nb\nEOF",
        "ONBUİLD RUN true",
        "\u{a0}ADD a b",
        "ADD\x0ba b",
        "RUN cat <<A <<B\nA",
        "RUN [\"a\"] <<EOF\nADD a b\nEOF",
        "RUN a \\\r\r\nADD a b",
        "RUN echo ${A:-\" <<X \"}",
        "RUN cat ${A%b} <<EOF\nADD a b\nEOF",
        "RUN echo a<< <<EOF\nADD a b\nEOF",
    ] {
        assert_eq!(faulty_lines(format!("FROM a\n{body}\n")).first(), Some(&2), "{body}");
    }
    for head in ["// syntax=a", "{\"syntax\": \"a\"}", "  # escape=`", "#syntax\t=a"] {
        assert_eq!(faulty_lines(format!("{head}\nFROM a\n")), [1], "{head}");
    }
    assert_eq!(faulty_lines("# unknown=1\n# syntax=a\nFROM a\n"), [2]);
}

#[test]
fn only_a_real_heredoc_hides_the_lines_after_it() {
    for opener in [
        "RUN echo '<<EOF'",
        "RUN echo \\<<EOF",
        "RUN cat<<EOF",
        "RUN cat <<<EOF",
        "RUN echo it's <<EOF",
        "RUN [\"sh\", \"-c\", \"cat <<EOF \"]",
        "RUN cat << EOF",
        "CMD cat <<EOF",
        "ENV A <<EOF",
    ] {
        assert!(faulty_lines(format!("FROM a\n{opener}\nADD a b\nEOF\n")).contains(&3), "{opener}");
    }
    for (opener, end) in [
        ("RUN 3<<EOF cat", "EOF"),
        ("RUN [ \"$A\" = b ] || cat <<EOF", "EOF"),
        ("RUN <<-\"E F\"", "\t\tE F"),
        ("RUN cat <<\\EOF >${HOME}/a", "EOF"),
        ("RUN <<A cat \\\n  && cat <<B", "A\nONBUILD x\nB"),
    ] {
        assert_eq!(faulty_lines(format!("FROM a\n{opener}\nADD a b\n{end}\nRUN true\n")), [0; 0], "{opener}");
    }
}

#[test]
fn size_and_encoding_are_checked() {
    let full = format!("FROM a\n#{}", "x".repeat(Dockerfile::MAX_LEN - 8));
    assert_eq!(Dockerfile::parse(&full).unwrap().as_str(), full);
    assert!(Dockerfile::parse(full + "x").unwrap_err().to_string().contains("16 KiB"));
    assert_eq!(faulty_lines(b"FROM a\nRUN \xff\n"), [2]);
    assert_eq!(faulty_lines(b"FROM a\n\nRUN \0\n"), [3]);
}

#[test]
fn invisible_faults_are_named() {
    for (text, cause) in
        [("# a\rFROM a\r", "CR alone"), ("FROM a\nRUN\u{a0}a\n", "no-break"), ("FROM a\nRUN <<E\nE \n", "no space")]
    {
        assert!(Dockerfile::parse(text).unwrap_err().to_string().contains(cause), "{text:?}");
    }
}

#[test]
fn a_gigabyte_is_refused_without_being_read() {
    let mut gigabyte = io::repeat(b'#').take(1 << 30);
    assert!(Dockerfile::read(&mut gigabyte).is_err());
    assert_eq!((1 << 30) - gigabyte.limit(), Dockerfile::MAX_LEN as u64 + 1);
}

#[test]
fn needs_name_the_line_and_the_engine() {
    let text = "FROM a\nRUN true\nRUN --mount=type=cache,target=/c true\nRUN <<E\nE\nARG TARGETARCH\nRUN echo \\\\\n";
    let dockerfile = Dockerfile::parse(text).unwrap();
    let needs: Vec<_> = dockerfile.needs().iter().map(|need| (need.line, need.buildkit, need.engine)).collect();
    assert_eq!(needs, [(3, true, (20, 10)), (4, true, (23, 0)), (6, true, (20, 10)), (7, false, (20, 10))]);
}

#[test]
fn images_leave_out_stages_and_fill_in_arguments() {
    let text = "ARG V=12 R\nFROM ${R:-mirror.example}/debian:$V AS One\nFROM one\nFROM node AS node\nFROM $UNSET\n\
                FROM scratch\nCOPY --from=0 a b\nCOPY --from=ONE a b\nRUN --mount=from=tools:1,target=/t true\n";
    assert_eq!(Dockerfile::parse(text).unwrap().images(), ["mirror.example/debian:12", "node", "tools:1"]);

    let doubling = format!("ARG A=x\n{}FROM $A\n", "ARG A=$A$A\n".repeat(1000));
    assert!(Dockerfile::parse(doubling).unwrap().images().iter().all(|image| image.len() <= 512));
}

#[test]
fn a_forbidden_instruction_is_found_however_it_is_spelt() {
    let harmless =
        ["RUN true", "# a \\", "", "RUN a \\\n\n# c\n b", "RUN <<E\nADD a b\nE", "ENV A=\"<<B\"", "RUN a \\\\"];
    let forbidden = ["ADD a b", "COPY a b", "ONBUILD RUN a", "RUN --network=host a", "RUN --mount=type=ssh a"];
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..2000 {
        let mut text = String::from("FROM a\n");
        for _ in 0..random.usize(..5) {
            text += &format!("{}\n", random.choice(harmless).unwrap());
        }
        let line = text.lines().count() + 1;
        text += random.choice(["", " ", "\t"]).unwrap();
        let (keyword, rest) = random.choice(forbidden).unwrap().split_once(' ').unwrap();
        let keyword = keyword.chars().map(|c| if random.bool() { c.to_ascii_lowercase() } else { c });
        for character in keyword.collect::<Vec<_>>().into_iter().chain([' ']).chain(rest.chars()) {
            if random.u8(..8) == 0 {
                text += random.choice(["\\\n", "\\ \t\r\n", "\\\n# note\n\n"]).unwrap();
            }
            text.push(character);
        }
        assert_eq!(faulty_lines(&text), [line], "{text}");
    }
}

#[test]
fn no_text_panics_or_names_a_line_that_it_lacks() {
    let pieces = [
        "FROM ", "RUN ", "COPY ", "ARG ", "--mount=", "--from=", "--", "<<", "<<-", "E", "\n", "\r", "\\", "\"", "'",
        "$", "${", "}", ":-", "#", "=", ",", " ", "é", "\u{feff}", "\u{2028}", "[", "]",
    ];
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..20_000 {
        let text: String = (0..random.usize(..24)).map(|_| random.choice(pieces).unwrap()).collect();
        let lines = 1..=text.split('\n').count();
        assert!(faulty_lines(&text).iter().all(|line| lines.contains(line)), "{text:?}");
    }
}
