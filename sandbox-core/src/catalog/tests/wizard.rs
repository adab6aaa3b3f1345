use serde_json::json;

use super::*;
use crate::{Cpus, Size};

#[derive(Debug)]
struct Says(String);

#[async_trait]
impl Model for Says {
    async fn complete(&self, instructions: &str, request: &str) -> Result<String> {
        assert!(Base::ALL.iter().all(|base| instructions.contains(base.as_str())));
        assert!(!instructions.to_lowercase().contains("docker") && !instructions.contains(request));
        Ok(self.0.clone())
    }
}

async fn draft(catalog: &Catalog, reply: impl ToString) -> Result<Draft> {
    catalog.draft(&admin(), &Says(reply.to_string()), "It turns invoices into tables").await
}

#[tokio::test]
async fn a_draft_has_the_limits_of_its_class_and_is_not_saved() {
    let (catalog, _) = catalog().await;
    for (workload, memory, cpus) in [("light", "512m", "0.5"), ("builds", "2g", "2"), ("e2e", "4g", "4")] {
        let object = json!({ "id": "node", "base": "node", "workload": workload, "reasons": ["One.", "Two."] });
        let draft =
            draft(&catalog, format!("<think>{{}}</think>Here {{it}} is:\n```json\n{object}\n```")).await.unwrap();
        assert_eq!([draft.memory.to_string(), draft.cpus.to_string()], [memory, cpus]);
        assert_eq!((draft.id.as_str(), draft.reasons.as_str()), ("node-2", "One. Two."));
    }
    assert_eq!(catalog.list().await.unwrap().len(), Base::ALL.len());
}

#[tokio::test]
async fn an_overreaching_reply_is_cut_down_to_a_valid_profile() {
    let (catalog, _) = catalog_with(CatalogConfig::new().allow_docker_socket(true)).await;
    let reply = json!({
        "id": "privileged", "name": "a\nb".repeat(99), "base": "python", "workload": "builds", "memory": "64g",
        "cpus": 99, "packages": ["jq", "jq; id", 3], "docker_socket": true, "dockerfile_override": "FROM a",
        "image": in_registry("a"),
    });
    let draft = draft(&catalog, reply).await.unwrap();
    assert_eq!((draft.memory, draft.cpus, draft.adjustments.len()), (Size::gib(8), Cpus::cores(8), 6));
    let profile = catalog.create(&admin(), draft.to_form()).await.unwrap();
    assert_eq!(profile.source, Source::Base { base: Base::Python, packages: vec!["jq".into()] });
    assert!(!profile.docker_socket && profile.image.is_none() && profile.id.as_str() == "custom-python");
}

#[tokio::test]
async fn a_reply_that_is_no_draft_is_an_error() {
    let (catalog, _) = catalog().await;
    let deep = "{\"a\":".repeat(10_000);
    for reply in ["", "No.", "{}", r#"{"base": "ubuntu", "workload": "light"}"#, r#"{"base": "node"}"#, &deep] {
        assert_eq!(draft(&catalog, reply).await.unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert_eq!(faulty_fields(catalog.draft(&admin(), &Says(String::new()), " ").await), ["description"]);
    let refused = catalog.draft(&Actor::reader("guest"), &Says(String::new()), "work").await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Forbidden);
}
