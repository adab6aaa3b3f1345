//! What the two archive targets share.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Builds a tar archive from lines of `TYPE NAME LINK CONTENT`, or passes on raw blocks after a first byte of 0xff.
///
/// Checksums are made right either way, since the fuzzer would not get past them.
pub fn archive(input: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    if let [0xff, raw @ ..] = input {
        archive.extend(raw);
        archive.resize(raw.len().next_multiple_of(512), 0);
        archive.chunks_mut(512).for_each(seal);
    } else {
        input.split(|byte| *byte == b'\n').take(32).for_each(|line| append(line, &mut archive));
    }
    archive.extend([0; 1024]);
    archive
}

fn append(line: &[u8], archive: &mut Vec<u8>) {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    let [kind, name, link, content] = [(); 4].map(|()| fields.next().unwrap_or_default());
    // An extended header's records end in newlines, which a line cannot hold.
    let content: Vec<u8> = content.iter().map(|byte| if *byte == b';' { b'\n' } else { *byte }).collect();
    let size = format!("{:011o}", content.len());
    let mut block = [0; 512];
    for (at, width, value) in [
        (0, 100, name),
        (100, 8, b"0000751"),
        (124, 12, size.as_bytes()),
        (136, 12, b"00000000001"),
        (156, 1, kind),
        (157, 100, link),
        (257, 8, b"ustar  "),
    ] {
        block[at..][..value.len().min(width)].copy_from_slice(&value[..value.len().min(width)]);
    }
    seal(&mut block);
    archive.extend(block.iter().chain(&content));
    archive.resize(archive.len().next_multiple_of(512), 0);
}

fn seal(block: &mut [u8]) {
    block[148..156].fill(b' ');
    let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
    block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
}

/// Lets `extract` fill a folder, and panics if it touches the folder's parent or its sibling `out`.
pub fn assert_contained(extract: impl FnOnce(&Path)) {
    let root = std::env::temp_dir().join(format!("sandbox-fuzz-{}", std::process::id()));
    fs::create_dir_all(root.join("out")).unwrap();
    fs::create_dir(root.join("in")).unwrap();
    fs::write(root.join("out/f"), "kept").unwrap();
    let survey = || {
        ["", "out", "out/f"].map(|name| {
            let found = fs::symlink_metadata(root.join(name)).unwrap();
            let entries = fs::read_dir(root.join(name)).map_or(0, Iterator::count);
            (found.ino(), found.mode(), found.nlink(), found.size(), found.modified().unwrap(), entries)
        })
    };
    let before = survey();
    extract(&root.join("in"));
    assert_eq!(survey(), before, "the archive reached outside its folder");
    fs::remove_dir_all(root).unwrap();
}
