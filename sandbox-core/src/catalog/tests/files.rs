use super::*;
use crate::Size;

const FILE: &str = r#"version = 1

[profiles.node]
memory = "2g"

[profiles.reports]
name = "Отчёты"
base = "python"
packages = ["jq", "poppler-utils"]
memory = "512m"
cpus = "2"
cache_env = { MPLCONFIGDIR = "/cache/mpl" }

[profiles.tools]
dockerfile_override = '''
FROM debian:12
RUN echo "a" \
  && true
'''
"#;

async fn imported(text: &str) -> Result<Catalog> {
    let (catalog, _) = catalog().await;
    catalog.import(&admin(), &ProfileFile::parse(text)?).await?;
    Ok(catalog)
}

async fn faulty_lines(text: &str) -> Vec<usize> {
    imported(text).await.unwrap_err().problems().iter().map(|problem| problem.line.unwrap()).collect()
}

#[tokio::test]
async fn a_file_as_people_save_it_reads_as_the_clean_one() {
    let respelt = FILE
        .replace("version = 1", "version = '1'")
        .replace("\"2g\"", "\"2G\"")
        .replace("512m", "512MiB")
        .replace("cpus = \"2\"", "cpus = 2");
    for text in [FILE.to_owned(), format!("\u{feff}{}", respelt.replace('\n', "\r\n"))] {
        assert_eq!(imported(&text).await.unwrap().export(&[]).await.unwrap(), FILE);
    }
}

#[tokio::test]
async fn faults_have_the_lines_of_the_file() {
    let text = FILE.replace("packages", "pakages").replace("\"2\"", "nan").replace("  && true", "  a\nADD a b");
    assert_eq!(faulty_lines(&text).await, [9, 11, 19]);
    assert!(imported(&text).await.unwrap_err().to_string().contains("did you mean `packages`?"));
    assert_eq!(faulty_lines("\n[profiles.a]\ndockerfile_override = \"FROM a\\nADD a b\"").await, [3]);
    assert_eq!(faulty_lines("\n[profile.a]\nbase = \"node\"").await, [2]);
    assert_eq!(faulty_lines("\n[profiles.a]\nbase = node").await, [3]);
    assert_eq!(faulty_lines("\n[profiles.standard]\nbase = \"node\"").await, [2]);
    assert_eq!(faulty_lines("[profiles.a]\nid = \"b\"").await, [2]);
    assert!(imported("version =\u{a0}1").await.unwrap_err().to_string().contains("no-break space"));
    assert_eq!(faulty_lines("\nversion = 2\nnews = 1").await, [2]);
}

#[tokio::test]
async fn a_faulty_file_changes_nothing_and_a_repeat_keeps_the_images() {
    let catalog = imported(FILE).await.unwrap();
    catalog.build(&admin(), "reports", |_| {}).await.unwrap();
    let before = catalog.list().await.unwrap();
    let faulty = ProfileFile::parse(FILE.replace("2g", "3g").replace("FROM", "ADD")).unwrap();
    catalog.import(&admin(), &faulty).await.unwrap_err();
    let again = catalog.import(&admin(), &ProfileFile::parse(FILE).unwrap()).await.unwrap();
    assert!(again.iter().map(|each| each.outcome).eq([ImportOutcome::Unchanged; 3]));
    assert_eq!(catalog.list().await.unwrap(), before);
}

#[tokio::test]
async fn any_profile_survives_export_and_import() {
    let pieces = ["'", "'''", "\"", "\"\"\"", "\\", "\r", "\t", "é", "\u{7f}", "\n#", "\r\n#", " ", "[a]"];
    let mut random = fastrand::Rng::with_seed(5);
    let (catalog, _) = catalog().await;
    for number in 0..200 {
        let noise: String = (0..random.usize(..8)).map(|_| random.choice(pieces).unwrap()).collect();
        let text = format!("FROM a\n#{noise}{}", random.choice(["", "\n"]).unwrap());
        let form = ProfileForm::new(format!("p{number}")).dockerfile_override(text);
        let form =
            form.description(noise.replace(['\r', '\u{7f}'], "")).memory(Size::bytes(random.u64(1 << 30..1 << 40)));
        catalog.create(&admin(), form).await.unwrap();
    }
    let copy = imported(&catalog.export(&[]).await.unwrap()).await.unwrap();
    let forms =
        async |catalog: &Catalog| catalog.list().await.unwrap().iter().map(Profile::to_form).collect::<Vec<_>>();
    assert_eq!(forms(&copy).await, forms(&catalog).await);
}

#[test]
fn an_endless_or_deeply_nested_file_is_refused() {
    assert_eq!(ProfileFile::read(std::io::repeat(b'#')).unwrap_err().kind(), ErrorKind::TooLarge);
    let nested = format!("[profiles.a]\nname = {}{}", "[".repeat(50_000), "]".repeat(50_000));
    assert_eq!(ProfileFile::parse(nested).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_built_in_keeps_its_shipped_cache_variables_beneath_the_files() {
    let text = "version = 1\n\n[profiles.python]\ncache_env = { A = \"/cache/a\", UV_CACHE_DIR = \"/cache/mine\" }\n";
    let catalog = imported(text).await.unwrap();
    let variables = catalog.get("python").await.unwrap().cache_env;
    assert!(variables.values().eq(["/cache/a", "/cache/pip", "/cache/mine"]), "{variables:?}");
    assert_eq!(catalog.export(&[]).await.unwrap(), text);

    let restored = catalog.edit(&admin(), "python", |form| form.cache_env("UV_CACHE_DIR", "")).await.unwrap();
    assert_eq!(restored.cache_env["UV_CACHE_DIR"], "/cache/uv");

    let full = (0..64).fold(ProfileForm::default(), |form, number| form.cache_env(format!("V{number}"), "/cache"));
    assert_eq!(faulty_fields(catalog.update(&admin(), "python", full, None).await), ["cache_env"]);
}
