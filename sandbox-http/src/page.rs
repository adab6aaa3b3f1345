//! The admin page's files. They hold no data, so they are served to anyone; all that the page shows needs access.

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;

/// Nothing loads from elsewhere, no string can become markup or script, and no other site can frame the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($media:literal: $($name:literal)*;)*) => {
        &[$($(($name, concat!($media, "; charset=utf-8"), include_str!(concat!("../page/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html": "index.html";
    "image/svg+xml": "icon.svg";
    "text/css": "page.css" "dialog.css";
    "text/javascript": "actions.js" "api.js" "build.js" "code.js" "dom.js" "editor.js" "form.js" "history.js";
    "text/javascript": "i18n.js" "main.js" "phrases.js";
};

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The target is relative, because the router does not know under which prefix an ingress shows it.
    let router = Router::new().route("/admin", get(async || Redirect::temporary("admin/")));
    FILES.iter().fold(router, |router, &(name, media, text)| {
        let headers = [(header::CONTENT_TYPE, media), (header::CONTENT_SECURITY_POLICY, POLICY)];
        router.route(&format!("/admin/{}", name.trim_end_matches("index.html")), get(async move || (headers, text)))
    })
}
