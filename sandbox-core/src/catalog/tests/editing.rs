use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::*;
use crate::{Cpus, Size};

#[tokio::test]
async fn every_fault_of_a_form_is_named_by_its_field() {
    let (catalog, _) = catalog().await;
    let bad = form(json!({
        "id": "Bad Id", "name": 7, "base": "nod", "packages": ["jq; id"], "memroy": "1g", "cpus": "many",
        "cache_env": { "A": "/etc" }, "docker_socket": "yes",
    }));
    let error = catalog.create(&admin(), bad).await.unwrap_err();
    assert!(error.to_string().contains("did you mean `memory`?") && error.to_string().contains("`node`?"), "{error}");
    let expected = ["memroy", "id", "name", "base", "packages", "docker_socket", "cpus", "cache_env"];
    assert_eq!(faulty_fields(Err::<(), _>(error)), expected);
}

#[tokio::test]
async fn a_profile_has_exactly_one_source_and_sensible_limits() {
    let (catalog, _) = catalog().await;
    let (pin, text) = (in_registry("a").to_string(), "FROM a\n");
    for (fields, at_fault) in [
        (json!({}), "base"),
        (json!({ "base": "node", "image": pin }), "image"),
        (json!({ "dockerfile_override": text, "image": pin }), "image"),
        (json!({ "base": "node", "dockerfile_override": text }), "dockerfile_override"),
        (json!({ "dockerfile_override": text, "packages": ["jq"] }), "packages"),
        (json!({ "dockerfile_override": "FROM a\nADD a b\n" }), "dockerfile_override"),
        (json!({ "image": "node:22" }), "image"),
        (json!({ "base": "node", "memory": 512 }), "memory"),
        (json!({ "base": "node", "memory": "1g", "scratch_size": "1g" }), "memory"),
        (json!({ "base": "node", "shm_size": "1k" }), "shm_size"),
        (json!({ "base": "node", "docker_socket": true }), "docker_socket"),
    ] {
        let result = catalog.create(&admin(), form(fields.clone()).set("id", "a")).await;
        assert_eq!(faulty_fields(result), [at_fault], "{fields}");
    }
}

#[tokio::test]
async fn cache_values_lie_under_the_cache_once_normalised() {
    let (catalog, _) = catalog().await;
    let with = |name: &str, path: &str| ProfileForm::new("a").base(Base::Node).cache_env(name, path);
    for path in ["/cache/../etc", "/cachet", "cache/a", "/", "/cache/a:/etc", "/cache/a\nb", "/cache/a/../.."] {
        assert_eq!(faulty_fields(catalog.create(&admin(), with("A", path)).await), ["cache_env"], "{path}");
    }
    assert_eq!(faulty_fields(catalog.create(&admin(), with("A=B", "/cache")).await), ["cache_env"]);
    assert_eq!(catalog.create(&admin(), with("A", "//cache/./b/../c/")).await.unwrap().cache_env["A"], "/cache/c");
}

#[tokio::test]
async fn privilege_levels_are_refused_everywhere() {
    let (catalog, _) = catalog().await;
    for id in ["restricted", "standard", "privileged"] {
        assert_eq!(faulty_fields(catalog.create(&admin(), ProfileForm::new(id).base(Base::Node)).await), ["id"]);
        assert_eq!(faulty_fields(catalog.check_assignment(id).await), ["id"]);
        assert_eq!(faulty_fields(catalog.resolve(id).await), ["id"]);
    }
}

#[tokio::test]
async fn a_built_in_changes_only_in_its_resources_and_keeps_them() {
    let (catalog, _) = catalog_with(CatalogConfig::new().allow_docker_socket(true)).await;
    for (field, value) in [
        ("name", json!("Mine")),
        ("packages", json!(["jq"])),
        ("dockerfile_override", json!("FROM a")),
        ("image", json!(in_registry("a"))),
        ("docker_socket", json!(true)),
    ] {
        assert_eq!(faulty_fields(catalog.edit(&admin(), "node", |form| form.set(field, value.clone())).await), [field]);
    }
    assert_eq!(catalog.delete(&admin(), "node", None).await.unwrap_err().kind(), ErrorKind::Conflict);

    catalog.edit(&admin(), "node", |form| form.memory(Size::gib(3)).cache_env("A", "/cache/a")).await.unwrap();
    let built = catalog.build(&admin(), "node", |_| {}).await.unwrap();
    assert_eq!((built.memory, built.cache_env.len()), (Some(Size::gib(3)), 3));
    let reopened = Catalog::open(catalog.store.clone(), CatalogConfig::new()).await.unwrap();
    assert_eq!(reopened.get("node").await.unwrap(), built);

    let reset = catalog.update(&admin(), "node", ProfileForm::default(), None).await.unwrap();
    assert_eq!((reset.memory, reset.cache_env.len(), reset.image), (None, 2, built.image));
}

#[tokio::test]
async fn built_ins_are_valid_and_compose_deterministically() {
    let (catalog, _) = catalog().await;
    for profile in catalog.list().await.unwrap() {
        assert_eq!(catalog.edit(&admin(), profile.id.as_str(), |form| form).await.unwrap(), profile);
        assert!(catalog.preview(&profile.to_form()).unwrap().needs().is_empty());
    }
    let preview = |packages: &[&str]| {
        catalog.preview(&ProfileForm::default().base(Base::Node).packages(packages.to_vec())).unwrap().to_string()
    };
    let expected =
        "FROM node:22-alpine\nRUN apk add --no-cache bash curl git jq ripgrep\nRUN apk add --no-cache g++ make\n";
    assert_eq!([preview(&["make", "g++"]), preview(&["g++", "make", "g++"])], [expected; 2]);
}

#[tokio::test]
async fn a_mirror_replaces_the_image_and_stays_one_word() {
    let mirror = Mirror::new("registry.example/debian:12").package_manager(PackageManager::Apt);
    let (catalog, _) = catalog_with(CatalogConfig::new().mirror(Base::Node, mirror)).await;
    let text = catalog.preview(&ProfileForm::default().base(Base::Node)).unwrap().to_string();
    assert!(text.starts_with("FROM registry.example/debian:12\nRUN apt-get update") && !text.contains("apk"), "{text}");

    let config = toml::from_str("[mirrors.node]\nimage = \"a\\nRUN id\"").unwrap();
    assert_eq!(faulty_fields(Catalog::open(MemoryCatalogStore::new(), config).await), ["mirrors.node.image"]);
}

#[tokio::test]
async fn a_stale_edit_is_refused_even_after_the_id_was_reused() {
    let (catalog, _) = catalog().await;
    let form = ProfileForm::new("a").base(Base::Node);
    let first = catalog.create(&admin(), form.clone()).await.unwrap();
    assert_eq!(catalog.create(&admin(), form.clone()).await.unwrap_err().kind(), ErrorKind::Conflict);
    catalog.delete(&admin(), "a", Some(first.revision)).await.unwrap();
    let second = catalog.create(&admin(), form.clone()).await.unwrap();

    let edit = form.cpus(Cpus::cores(1));
    let stale = catalog.update(&admin(), "a", edit.clone(), Some(first.revision)).await;
    assert_eq!(stale.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(catalog.delete(&admin(), "a", Some(first.revision)).await.unwrap_err().kind(), ErrorKind::Conflict);
    assert!(catalog.update(&admin(), "a", edit, Some(second.revision)).await.unwrap().revision > second.revision);
}

#[tokio::test]
async fn a_reader_changes_and_builds_nothing() {
    let (catalog, builder) = catalog().await;
    let (reader, form) = (Actor::reader("guest"), ProfileForm::new("a").base(Base::Node));
    let refusals = [
        catalog.create(&reader, form.clone()).await.map(drop),
        catalog.update(&reader, "node", form, None).await.map(drop),
        catalog.delete(&reader, "node", None).await,
        catalog.build(&reader, "node", |_| {}).await.map(drop),
        catalog.pull(&reader, "node", |_| {}).await.map(drop),
        catalog.push(&reader, "node", "a", |_| {}).await.map(drop),
        catalog.pin(&reader, "a").await.map(drop),
        catalog.pull_tag(&reader, "a", |_| {}).await.map(drop),
        catalog.import(&reader, &ProfileFile::parse("").unwrap()).await.map(drop),
    ];
    assert_eq!(refusals.map(|result| result.unwrap_err().kind()), [ErrorKind::Forbidden; 9]);
    assert_eq!(catalog.audit(0, 100).await.unwrap().len(), Base::ALL.len());
    assert!(lock(&builder.present).is_empty());
}

#[tokio::test]
async fn the_audit_stream_has_every_change_once_and_in_order() {
    let (catalog, _) = catalog().await;
    let seeded = Base::ALL.len() as u64;
    let watcher = tokio::spawn(catalog.watch(seeded).take(4).try_collect::<Vec<_>>());
    // A second catalogue stands for another process, which cannot wake the stream.
    let other = Catalog::open(catalog.store.clone(), CatalogConfig::new()).await.unwrap();
    catalog.create(&admin(), ProfileForm::new("a").base(Base::Node)).await.unwrap();
    for _ in 0..2 {
        catalog.edit(&admin(), "a", |form| form.memory(Size::gib(1))).await.unwrap();
    }
    catalog.build(&admin(), "a", |_| {}).await.unwrap();
    tokio::task::yield_now().await;
    other.delete(&Actor::writer("other"), "a", None).await.unwrap();

    let events = watcher.await.unwrap().unwrap();
    let seen: Vec<_> =
        events.iter().map(|event| format!("{} {} {:?}", event.kind, event.actor, event.changed)).collect();
    let expected = ["created admin []", "updated admin [\"memory\"]", "built admin []", "deleted other []"];
    assert_eq!(seen, expected.map(|text| format!("sandbox.profile.{text}")));
    assert!(events.iter().map(|event| event.sequence).eq(seeded + 1..=seeded + 4));
    assert_eq!(serde_json::from_value::<Vec<AuditEvent>>(json!(events)).unwrap(), events);
}
