//! Input and output: exact, bounded and independent.

use crate::{
    Command, Event, Size, Termination, TextDecoder,
    testing::fixture::{Fixture, noise, read_until, run, stdout},
};

cases![
    stdin_comes_back_exactly,
    piped_stdin_is_a_conversation,
    unread_stdin_is_no_failure,
    output_is_exact,
    flood_keeps_head_and_tail,
    stderr_has_its_own_budget,
    split_characters_stay_whole,
    stalled_reader_loses_nothing_and_blocks_nobody,
];

async fn stdin_comes_back_exactly(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for input in [Vec::new(), noise(50 << 20)] {
        let output =
            sandbox.exec(Command::new(["cat"]).stdin(input.clone()).output_limit(Size::mib(64))).await.unwrap();
        assert!(output.success() && output.stdout.bytes() == input, "{} bytes came", output.stdout.bytes().len());
    }
}

async fn piped_stdin_is_a_conversation(fixture: Fixture) {
    let command = Command::shell(r#"while read -r line; do echo "<$line>"; done; echo end"#).stdin_piped();
    let mut process = fixture.sandbox().await.spawn(command).await.unwrap();
    for word in ["one", "two"] {
        process.write(format!("{word}\n")).await.unwrap();
        assert_eq!(read_until(&mut process, "\n").await, format!("<{word}>\n"));
    }
    process.close_stdin().await.unwrap();
    assert_eq!(process.wait().await.unwrap().stdout.text(), "end\n");
}

async fn unread_stdin_is_no_failure(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for script in ["echo done; exit 4", "exec <&-; sleep 1; echo done; exit 4"] {
        let output = sandbox.exec(Command::shell(script).stdin(noise(8 << 20))).await.unwrap();
        assert_eq!((output.termination, &*output.stdout.text()), (Termination::Exited(4), "done\n"));
    }
}

async fn output_is_exact(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let output = run(&sandbox, r"printf 'x\n\n\ny\rz\377\000'; printf '\000e\r\n' >&2").await;
    assert_eq!((output.stdout.bytes(), output.stderr.bytes()), (&b"x\n\n\ny\rz\xff\0"[..], &b"\0e\r\n"[..]));

    let line = Command::shell(r"dd if=/dev/zero bs=1000000 count=6 | tr '\000' a").output_limit(Size::mib(8));
    assert!(sandbox.exec(line).await.unwrap().stdout.bytes() == vec![b'a'; 6_000_000]);
}

async fn flood_keeps_head_and_tail(fixture: Fixture) {
    let mebibytes = std::env::var("SANDBOX_TEST_FLOOD_MIB").map_or(64, |text| text.parse::<u64>().unwrap());
    let script = format!("echo first; dd if=/dev/zero bs=1048576 count={mebibytes} 2>/dev/null; echo last; exit 3");
    let output = run(&fixture.sandbox().await, &script).await;
    assert_eq!(output.termination, Termination::Exited(3));
    assert!(output.stdout.head().starts_with(b"first\n") && output.stdout.tail().ends_with(b"last\n"));
    assert_eq!((output.stdout.bytes().len(), output.stdout.omitted()), (1 << 20, ((mebibytes - 1) << 20) + 11));
}

async fn stderr_has_its_own_budget(fixture: Fixture) {
    let output = run(&fixture.sandbox().await, "seq 1 999999; echo cause >&2").await;
    assert!(output.stdout.omitted() > 0 && output.stdout.text().ends_with("999999\n"));
    assert_eq!(output.stderr.text(), "cause\n");
}

async fn split_characters_stay_whole(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let mut process = sandbox.spawn(Command::shell(r"printf 'a\342\202'; sleep 0.2; printf '\254b'")).await.unwrap();
    let (mut decoder, mut text) = (TextDecoder::new(), String::new());
    while let Some(Event::Stdout(bytes)) = process.next().await.unwrap() {
        text += &decoder.push(&bytes);
    }
    assert_eq!(text, "a€b");

    let output = sandbox.exec(Command::shell("printf €€€€€€").output_limit(Size::bytes(8))).await.unwrap();
    assert_eq!(output.stdout.text(), "€\n[… 12 bytes omitted …]\n€");
}

async fn stalled_reader_loses_nothing_and_blocks_nobody(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let writer = Command::shell("dd if=/dev/zero bs=1000000 count=20").output_limit(Size::mib(32));
    let stalled = sandbox.spawn(writer).await.unwrap();
    assert_eq!(stdout(&sandbox, "sleep 1; echo meanwhile").await, "meanwhile\n");
    let output = stalled.wait().await.unwrap();
    assert_eq!((output.termination, output.stdout.bytes().len()), (Termination::Exited(0), 20_000_000));
}
