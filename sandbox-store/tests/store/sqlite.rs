use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use sandbox_core::{
    Cpus, ErrorKind, Result, Size,
    catalog::{Actor, AuditKind, Base, BuildOutcome, Catalog, CatalogConfig, ProfileForm, Source},
};
use sandbox_store::SqliteCatalogStore;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
};

/// Where this is set, a test is the writer that its first run started, and the value is the database.
const WRITER: &str = "SANDBOX_TEST_CATALOG_WRITER";

async fn open(path: impl AsRef<Path>) -> Result<Catalog> {
    Catalog::open(SqliteCatalogStore::open(path).await?, CatalogConfig::new()).await
}

fn start_writer(test: &str, path: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("sqlite::{test}"), "--nocapture"]).env(WRITER, path);
    command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

/// Adds one to a number that is kept in a profile's description.
async fn count_up(catalog: &Catalog) -> u64 {
    let increment = |form: ProfileForm| {
        let count: u64 = form.get("description").map_or(0, |text| text.as_str().unwrap().parse().unwrap());
        form.description((count + 1).to_string())
    };
    catalog.edit(&Actor::writer("writer"), "counter", increment).await.unwrap().description.parse().unwrap()
}

async fn ensure_counter(catalog: &Catalog) {
    let created = catalog.create(&Actor::writer("writer"), ProfileForm::new("counter").base(Base::Node)).await;
    assert!(created.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Conflict), "{created:?}");
}

/// The count, after checking that the log has one event for each change and no other.
async fn audited_count(path: &Path) -> u64 {
    let catalog = open(path).await.unwrap();
    let counter = catalog.get("counter").await.unwrap();
    let count = counter.description.parse().unwrap();
    assert_eq!(counter.revision, Base::ALL.len() as u64 + 1 + count);
    let tail = catalog.audit(counter.revision - 1, 2).await.unwrap();
    let tail: Vec<_> = tail.iter().map(|event| (event.sequence, event.kind)).collect();
    assert_eq!(tail, [(counter.revision, AuditKind::Updated)]);
    count
}

#[tokio::test]
async fn processes_that_create_and_edit_at_once_lose_nothing() {
    const EDITS: u64 = 25;
    if let Some(path) = std::env::var_os(WRITER) {
        let catalog = open(path).await.unwrap();
        ensure_counter(&catalog).await;
        for _ in 0..EDITS {
            count_up(&catalog).await;
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/catalog.db");
    for writer in [(); 4].map(|()| start_writer("processes_that_create_and_edit_at_once_lose_nothing", &path)) {
        assert!(writer.wait_with_output().await.unwrap().status.success());
    }
    assert_eq!(audited_count(&path).await, 4 * EDITS);
}

#[tokio::test]
async fn a_hundred_kills_leave_changes_and_audit_in_step() {
    if let Some(path) = std::env::var_os(WRITER) {
        let catalog = open(path).await.unwrap();
        ensure_counter(&catalog).await;
        loop {
            let started = Instant::now();
            let count = count_up(&catalog).await;
            println!("\nstored {count} {}", started.elapsed().as_micros());
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("catalog.db");
    let report = |line: &str| {
        let (count, micros) = line.strip_prefix("stored ")?.split_once(' ')?;
        Some((count.parse::<u64>().ok()?, micros.parse::<u64>().ok()?))
    };
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..100 {
        let mut writer = start_writer("a_hundred_kills_leave_changes_and_audit_in_step", &path);
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines();
        let (first, micros) = loop {
            if let Some(found) = report(&lines.next_line().await.unwrap().expect("the writer ended early")) {
                break found;
            }
        };
        // The pause only spreads the kills over the length of a write.
        std::thread::sleep(Duration::from_micros(random.u64(..=micros.min(50_000))));
        writer.kill().await.unwrap();

        let mut rest = String::new();
        lines.into_inner().read_to_string(&mut rest).await.unwrap();
        let confirmed = rest.lines().rev().find_map(report).map_or(first, |(count, _)| count);
        let count = audited_count(&path).await;
        assert!(count == confirmed || count == confirmed + 1, "{count} stored, {confirmed} confirmed");
    }
    let connection = rusqlite::Connection::open(&path).unwrap();
    assert_eq!(connection.query_row("PRAGMA integrity_check", (), |row| row.get::<_, String>(0)).unwrap(), "ok");
}

#[tokio::test]
async fn a_change_whose_event_cannot_be_stored_is_not_stored() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("catalog.db");
    let catalog = open(&path).await.unwrap();
    let trigger = "CREATE TRIGGER fail BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'no'); END";
    rusqlite::Connection::open(&path).unwrap().execute_batch(trigger).unwrap();
    catalog.create(&Actor::writer("writer"), ProfileForm::new("a").base(Base::Node)).await.unwrap_err();
    assert_eq!(catalog.get("a").await.unwrap_err().kind(), ErrorKind::UnknownProfile);
}

#[tokio::test]
async fn a_later_foreign_or_damaged_file_is_refused_and_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let [later, foreign, damaged, text] = ["later", "foreign", "damaged", "text"].map(|name| folder.path().join(name));
    let run = |path: &Path, sql| rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap();
    let opened_before = open(&later).await.unwrap();
    run(&later, "PRAGMA user_version = 999");
    run(&foreign, "CREATE TABLE theirs (a)");
    open(&damaged).await.unwrap();
    run(&damaged, "UPDATE profiles SET record = '{'");
    std::fs::write(&text, "not a database\n".repeat(100)).unwrap();

    assert_eq!(opened_before.list().await.unwrap_err().kind(), ErrorKind::Corrupt);
    for path in [later, foreign, damaged, text] {
        let before = std::fs::read(&path).unwrap();
        let error = open(&path).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains(path.to_str().unwrap()), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

/// The file was written by the first release, and is never made again: every later one must read it.
#[tokio::test]
async fn a_catalogue_of_format_1_opens_with_everything_in_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("catalog.db");
    std::fs::write(&path, include_bytes!("../data/catalog-1.db")).unwrap();
    let catalog = open(&path).await.unwrap();

    let reports = ProfileForm::new("reports").name("Отчёты").description("Turns PDFs into text").toolchains(["python"]);
    let reports =
        reports.base(Base::Python).packages(["make", "poppler-utils"]).cache_env("MPLCONFIGDIR", "/cache/mpl");
    let reports = reports.memory(Size::gib(1)).cpus(Cpus::millis(500)).scratch_size(Size::mib(256));
    let reports = reports.tmp_size(Size::mib(32)).shm_size(Size::mib(16)).unset("docker_socket");
    assert_eq!(catalog.get("reports").await.unwrap().to_form(), reports);
    assert_eq!(catalog.get("node").await.unwrap().memory, Some(Size::gib(3)));
    assert!(catalog.resolve("browser-e2e").await.unwrap().details().image.is_some());

    let (tools, external) = (catalog.get("tools").await.unwrap(), catalog.get("external").await.unwrap());
    let Source::Dockerfile { dockerfile_override, .. } = &tools.source else { panic!("{tools:?}") };
    assert_eq!(dockerfile_override, "FROM fixture-base\nRUN echo made >/a\n");
    assert!(tools.docker_socket && tools.published.is_some() && tools.published == external.image);
    assert!(!catalog.status(tools).await.outdated);
    let builds = catalog.builds("tools", 10).await.unwrap().into_iter().map(|event| event.build.unwrap().outcome);
    assert!(builds.eq([BuildOutcome::Succeeded, BuildOutcome::Failed]));

    use AuditKind::*;
    let kinds: Vec<_> = catalog.audit(4, 12).await.unwrap().iter().map(|event| event.kind).collect();
    assert_eq!(
        kinds,
        [Updated, Built, Created, Created, BuildFailed, Updated, Built, Pushed, Created, Pulled, Created, Deleted]
    );
    catalog.delete(&Actor::writer("writer"), "reports", None).await.unwrap();
}
