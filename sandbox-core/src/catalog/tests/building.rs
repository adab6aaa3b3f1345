use std::time::Duration;

use futures::StreamExt;

use super::*;
use crate::{Cpus, Size};

async fn add_and_build(catalog: &Catalog, form: ProfileForm) -> Profile {
    let id = catalog.create(&admin(), form).await.unwrap().id;
    catalog.build(&admin(), id.as_str(), |_| {}).await.unwrap()
}

async fn refusal(catalog: &Catalog, id: &str) -> ErrorKind {
    catalog.resolve(id).await.unwrap_err().kind()
}

async fn last_build(catalog: &Catalog, id: &str) -> BuildRecord {
    catalog.builds(id, 1).await.unwrap().remove(0).build.unwrap()
}

#[tokio::test]
async fn unknown_unbuilt_and_missing_are_three_errors_and_never_a_fallback() {
    let (catalog, builder) = catalog_with(CatalogConfig::new().default_image(image_of("default"))).await;
    lock(&builder.present).insert(image_of("default"));
    assert_eq!(refusal(&catalog, "nope").await, ErrorKind::UnknownProfile);
    assert_eq!(refusal(&catalog, "node").await, ErrorKind::ProfileNotBuilt);
    catalog.check_assignment("node").await.unwrap();

    let built = catalog.build(&admin(), "node", |_| {}).await.unwrap();
    assert!(catalog.status(built.clone()).await.available);
    lock(&builder.present).remove(built.image.as_ref().unwrap());
    assert_eq!(refusal(&catalog, "node").await, ErrorKind::ImageMissing);
    assert_eq!(catalog.status(built).await.state, ProfileState::Missing);
    assert_eq!(catalog.resolve("").await.unwrap(), SandboxSpec::new().image(image_of("default")));
}

#[tokio::test]
async fn a_profile_overrides_only_what_it_sets() {
    let (catalog, _) = catalog_with(CatalogConfig::new().memory(Size::gib(3)).cpus(Cpus::cores(3))).await;
    assert_eq!(refusal(&catalog, "").await, ErrorKind::ProfileNotBuilt);
    catalog.build(&admin(), "base", |_| {}).await.unwrap();
    assert_eq!(catalog.resolve("").await.unwrap().details().profile.as_deref(), Some("base"));

    let form = ProfileForm::new("a").base(Base::Python).cpus(Cpus::cores(1)).cache_env("UV_CACHE_DIR", "/cache/mine");
    let image = add_and_build(&catalog, form).await.image.unwrap();
    let expected = SandboxSpec::new().image(image).profile("a").memory(Size::gib(3)).cpus(Cpus::cores(1));
    let expected = expected.cache_env("PIP_CACHE_DIR", "/cache/pip").cache_env("UV_CACHE_DIR", "/cache/mine");
    assert_eq!(catalog.resolve("a").await.unwrap(), expected);
}

#[tokio::test]
async fn a_restriction_covers_the_default_and_only_narrows() {
    let (catalog, _) = catalog().await;
    let narrow = catalog.restricted_to(["node", "python"]).restricted_to(["node", "base"]);
    narrow.check_assignment("node").await.unwrap();
    for id in ["python", "base", ""] {
        assert_eq!(refusal(&narrow, id).await, ErrorKind::Forbidden, "{id}");
    }
}

#[tokio::test]
async fn the_socket_needs_the_installations_consent_at_every_resolution() {
    let (catalog, _) = catalog_with(CatalogConfig::new().allow_docker_socket(true)).await;
    add_and_build(&catalog, ProfileForm::new("a").base(Base::Node).docker_socket(true)).await;
    assert!(catalog.resolve("a").await.unwrap().details().docker_socket);
    let withdrawn = Catalog::open(catalog.store.clone(), CatalogConfig::new()).await.unwrap();
    assert_eq!(refusal(&withdrawn, "a").await, ErrorKind::Forbidden);
}

#[tokio::test]
async fn a_new_recipe_clears_the_pin_and_new_settings_do_not() {
    let (catalog, builder) = catalog().await;
    let image = add_and_build(&catalog, ProfileForm::new("a").base(Base::Node).packages(["jq", "make"])).await.image;
    assert_eq!(lock(&builder.tags).get("sandbox-profile-a:latest"), image.as_ref());
    catalog.push(&admin(), "a", "registry.example/team/a:1", |_| {}).await.unwrap();

    let settings = |form: ProfileForm| form.memory(Size::gib(1)).name("A").packages(["make", "jq"]);
    let kept = catalog.edit(&admin(), "a", settings).await.unwrap();
    assert!(kept.image == image && kept.published.is_some());
    let cleared = catalog.edit(&admin(), "a", |form| form.packages(["jq"])).await.unwrap();
    assert_eq!((cleared.image, cleared.published, cleared.built_from), (None, None, None));
}

#[tokio::test]
async fn a_new_mirror_marks_a_build_outdated_and_keeps_it() {
    let (catalog, _) = catalog().await;
    let built = catalog.build(&admin(), "node", |_| {}).await.unwrap();
    assert!(!catalog.status(built.clone()).await.outdated);
    let config = CatalogConfig::new().mirror(Base::Node, Mirror::new("registry.example/node"));
    let mirrored = Catalog::open(catalog.store.clone(), config).await.unwrap();
    assert!(mirrored.status(built.clone()).await.outdated);
    assert_eq!(mirrored.resolve("node").await.unwrap().details().image, built.image);
}

#[tokio::test]
async fn a_failed_build_or_check_keeps_the_old_pin() {
    let (catalog, builder) = catalog().await;
    let built = catalog.build(&admin(), "node", |_| {}).await.unwrap();
    *lock(&builder.spawn_failure) = Some(ErrorKind::NotExecutable);
    assert_eq!(catalog.build(&admin(), "node", |_| {}).await.unwrap_err().kind(), ErrorKind::BuildFailed);

    assert_eq!(last_build(&catalog, "node").await.error.unwrap().matches("cannot start").count(), 1);
    *lock(&builder.spawn_failure) = Some(ErrorKind::NoSpace);
    assert_eq!(catalog.build(&admin(), "node", |_| {}).await.unwrap_err().kind(), ErrorKind::NoSpace);

    *lock(&builder.failure) = Some("  libssl-dev (no such package):");
    let error = catalog.rebuild(&admin(), "node", |_| {}).await.unwrap_err();
    assert!(error.kind() == ErrorKind::BuildFailed && error.to_string().contains("`openssl-dev`"), "{error}");
    assert_eq!(catalog.get("node").await.unwrap(), built);
    let record = last_build(&catalog, "node").await;
    assert!(
        record.outcome == BuildOutcome::Failed && record.log.ends_with("package):\n") && record.log.len() <= 16 << 10
    );
    assert_eq!(catalog.builds("node", 10).await.unwrap().len(), 4);
}

#[tokio::test]
async fn a_build_pins_only_the_recipe_that_it_built() {
    let (catalog, builder) = catalog().await;
    catalog.create(&admin(), ProfileForm::new("a").base(Base::Node).packages(["slow"])).await.unwrap();
    let build_during = async |change: fn(ProfileForm) -> ProfileForm| {
        let editing = async {
            builder.waiting.notified().await;
            catalog.edit(&admin(), "a", change).await.unwrap();
            builder.proceed.notify_one();
        };
        tokio::join!(async { catalog.build(&admin(), "a", |_| {}).await }, editing).0
    };
    let built = build_during(|form| form.memory(Size::gib(1))).await.unwrap();
    assert!(built.image.is_some() && built.memory == Some(Size::gib(1)));

    assert_eq!(build_during(|form| form.packages(["jq"])).await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(refusal(&catalog, "a").await, ErrorKind::ProfileNotBuilt);
    assert_eq!(last_build(&catalog, "a").await.outcome, BuildOutcome::Superseded);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_or_endless_build_is_recorded() {
    let (catalog, builder) = catalog_with(CatalogConfig::new().build_timeout(Duration::from_secs(60))).await;
    let added = catalog.create(&admin(), ProfileForm::new("a").dockerfile_override("FROM slow")).await.unwrap();
    let spawned = catalog.clone();
    let build = tokio::spawn(async move { spawned.build(&admin(), "a", |_| {}).await });
    builder.waiting.notified().await;
    build.abort();
    let event = Box::pin(catalog.watch(added.revision)).next().await.unwrap().unwrap();
    assert_eq!((event.kind, event.build.unwrap().outcome), (AuditKind::BuildFailed, BuildOutcome::Cancelled));

    assert_eq!(catalog.build(&admin(), "a", |_| {}).await.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    assert_eq!(catalog.get("a").await.unwrap(), added);
}

#[tokio::test]
async fn a_cluster_runs_only_what_was_pushed() {
    let (catalog, _) = catalog().await;
    let cluster = catalog.clone().with_runner(Runner::new(Builder { without_images: true, ..Builder::default() }));
    catalog.build(&admin(), "node", |_| {}).await.unwrap();
    assert!(cluster.resolve("node").await.unwrap_err().to_string().contains("push it"));
    let pushed = catalog.push(&admin(), "node", "registry.example/team/a:1", |_| {}).await.unwrap();
    assert_eq!(cluster.resolve("node").await.unwrap().details().image, pushed.published);
    assert_eq!(catalog.resolve("node").await.unwrap().details().image, pushed.image);
}

#[tokio::test]
async fn an_external_image_is_pulled_and_never_built() {
    let (catalog, _) = catalog().await;
    catalog.create(&admin(), ProfileForm::new("a").image(in_registry("a"))).await.unwrap();
    assert_eq!(refusal(&catalog, "a").await, ErrorKind::ImageMissing);
    assert_eq!(faulty_fields(catalog.build(&admin(), "a", |_| {}).await), ["image"]);
    catalog.pull(&admin(), "a", |_| {}).await.unwrap();
    assert_eq!(catalog.resolve("a").await.unwrap().details().image, Some(in_registry("a")));
    let moved = catalog.edit(&admin(), "a", |form| form.image(in_registry("b"))).await.unwrap();
    assert_eq!(moved.image, Some(in_registry("b")));
}

/// Each read of a profile waits for one more poll, as it would on a disk.
#[derive(Debug, Default)]
struct Yielding(MemoryCatalogStore);

#[async_trait]
impl CatalogStore for Yielding {
    async fn get(&self, id: &ProfileId) -> Result<Option<Profile>> {
        tokio::task::yield_now().await;
        self.0.get(id).await
    }

    async fn list(&self) -> Result<Vec<Profile>> {
        self.0.list().await
    }

    async fn commit(&self, change: Change) -> Result<Option<u64>> {
        self.0.commit(change).await
    }

    async fn events(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>> {
        self.0.events(after, limit).await
    }

    async fn builds(&self, id: &ProfileId, limit: usize) -> Result<Vec<AuditEvent>> {
        self.0.builds(id, limit).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_build_that_is_dropped_just_before_its_pin_is_recorded() {
    let builder = Arc::new(Builder::default());
    let catalog = Catalog::open(Yielding::default(), CatalogConfig::new()).await.unwrap();
    let (catalog, admin) = (catalog.with_runner(Runner::from_shared(builder.clone())), admin());
    let mut build = Box::pin(catalog.build(&admin, "node", |_| {}));
    while lock(&builder.tags).is_empty() {
        assert!(futures::poll!(&mut build).is_pending());
        tokio::task::yield_now().await;
    }
    drop(build);
    let mut events = Box::pin(catalog.watch(Base::ALL.len() as u64));
    let event = tokio::time::timeout(Duration::from_secs(60), events.next()).await.unwrap().unwrap().unwrap();
    assert_eq!(event.build.unwrap().outcome, BuildOutcome::Cancelled);
    assert_eq!(refusal(&catalog, "node").await, ErrorKind::ProfileNotBuilt);
}

#[tokio::test]
async fn a_deleted_profile_keeps_its_builds() {
    let (catalog, _) = catalog().await;
    add_and_build(&catalog, ProfileForm::new("a").base(Base::Node)).await;
    catalog.delete(&admin(), "a", None).await.unwrap();
    assert_eq!(last_build(&catalog, "a").await.outcome, BuildOutcome::Succeeded);
    for id in ["b", "Not an id"] {
        assert_eq!(catalog.builds(id, 1).await.unwrap_err().kind(), ErrorKind::UnknownProfile);
    }
}
