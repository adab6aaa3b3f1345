/** The catalogue's HTTP API. Addresses are relative to this file, so the page works under any prefix. */

/**
 * @typedef {object} Fields What the form edits.
 * @property {string} id
 * @property {string} name
 * @property {string} description
 * @property {string[]} toolchains
 * @property {string} [base]
 * @property {string[]} [packages]
 * @property {string} [dockerfile_override]
 * @property {string | null} image
 * @property {string | null} memory
 * @property {string | null} cpus
 * @property {string | null} scratch_size
 * @property {string | null} tmp_size
 * @property {string | null} shm_size
 * @property {Record<string, string>} cache_env
 * @property {boolean} docker_socket
 *
 * @typedef {object} Status What the server adds.
 * @property {"base" | "dockerfile" | "image"} source
 * @property {"not_built" | "ready" | "missing" | "unchecked"} state
 * @property {boolean} builtin
 * @property {boolean} building
 * @property {boolean} outdated
 * @property {number} revision
 *
 * @typedef {Fields & Status} Profile
 *
 * @typedef {object} Catalogue
 * @property {Profile[]} profiles
 * @property {string} actor
 * @property {"reader" | "writer"} role
 * @property {string[]} bases
 * @property {boolean} docker_socket_enabled
 * @property {boolean} builder_enabled
 *
 * @typedef {{ field?: string, line?: number, message: string }} Problem
 * @typedef {{ kind: string, message: string, problems?: Problem[] }} Failure
 * @typedef {{ type: "log", text: string } | { type: "done", image: string } | { type: "failed", error: Failure }} Step
 */

const ROOT = new URL("../v1/workspace/sandbox-profiles", import.meta.url).href;
const TOKEN = `sandbox-token:${ROOT}`;

/** A refusal by the server, or the lack of any answer. */
export class ApiError extends Error {
  /** @param {Failure} failure */
  constructor(failure) {
    super(failure.message);
    this.kind = failure.kind;
    this.problems = failure.problems ?? [];
  }
}

/** @param {string} token Sent as a bearer token for as long as this tab lives. */
export function useToken(token) {
  sessionStorage.setItem(TOKEN, token);
}

/**
 * @param {string} method
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} [signal]
 */
async function send(method, path, body, signal) {
  /** @type {Record<string, string>} */
  const headers = method === "GET" ? {} : { "content-type": "application/json" };
  const token = sessionStorage.getItem(TOKEN);
  if (token) headers.authorization = `Bearer ${token.replace(/[^!-~]/g, "")}`;
  const options = { method, headers, signal, body: body === undefined ? null : JSON.stringify(body) };
  const response = await fetch(ROOT + path, options).catch(() => {
    throw new ApiError({ kind: "offline", message: "" });
  });
  if (response.ok) return response;
  // A gateway in front of the service may answer with a page of its own.
  const answer = await response.json().catch(() => null);
  const kind = response.status === 401 ? "unauthenticated" : "http";
  throw new ApiError(answer?.error?.kind ? answer.error : { kind, message: `HTTP ${response.status}` });
}

/**
 * @template T
 * @param {string} method
 * @param {string} path
 * @param {unknown} [body]
 * @returns {Promise<T>}
 */
export async function call(method, path, body) {
  const response = await send(method, path, body);
  return response.status === 204 ? /** @type {T} */ (undefined) : response.json();
}

/**
 * The steps of a build or a pull, as they happen.
 * @param {string} method
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Step>}
 */
export async function* follow(method, path, signal) {
  const reader = (await send(method, path, undefined, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) if (line) yield JSON.parse(line);
  }
}
