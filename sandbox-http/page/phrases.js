/** Russian for the server's commonest sentences. The server speaks English, and what is not here stays so. */

import { language } from "./i18n.js";

/** Each pattern matches from a sentence's start, and its Russian stands for the whole sentence. */
const PHRASES = /** @type {[RegExp, string][]} */ ([
  [/^ADD is not allowed/, "ADD запрещён: у сборки нет контекста; скачайте файл через `RUN curl`"],
  [/^COPY without --from/, "COPY без --from запрещён: у сборки нет контекста; копируйте из стадии через `COPY --from`"],
  [/^ONBUILD is not allowed/, "ONBUILD запрещён; напишите саму инструкцию"],
  [/^the (`\w+`) directive/, "директива $1 запрещена; удалите эту строку"],
  [/^the Dockerfile (is empty|has no FROM)/, "в Dockerfile нет FROM; начните со строки вроде `FROM debian:12`"],
  [/^the Dockerfile passes 16 KiB/, "здесь Dockerfile превышает 16 КиБ; вынесите часть в базовый образ"],
  [/^(`.*`) is not an instruction/, "$1 — не инструкция; исправьте её или закончите предыдущую строку знаком `\\`"],
  [/^(\w+) comes before the first FROM/, "$1 стоит до первого FROM, где допустим только ARG; перенесите ниже"],
  [/^(\w+) has no arguments/, "у $1 нет аргументов; допишите или удалите инструкцию"],
  [/^(\w+) has no flag (`.*?`)/, "у $1 нет флага $2; исправьте или удалите его"],
  [
    /^RUN (`.*`) is not allowed/,
    "RUN $1 запрещён: сборка не получает сеть хоста, привилегии и устройства; уберите флаг",
  ],
  [/^a bind mount without/, "bind без `from` читает контекст сборки, которого нет; добавьте `from=СТАДИЯ`"],
  [/^a mount of type (`.*?`)/, "тип монтирования $1 запрещён; доступны `cache`, `tmpfs` и `bind` с `from`"],
  [/^the heredoc never ends.* (`.*`)/, "heredoc не закрыт; закончите его строкой $1"],
  [/^(`.*`) is not a size/, "$1 — не размер; укажите число и единицу, например `512m` или `2g`"],
  [/^(`.*`) is not a number of CPUs/, "$1 — не число процессоров; укажите, например, `2` или `0,5`"],
  [/^(\S+) is out of range; give (\S+) to (\S+)/, "$1 вне диапазона; укажите от $2 до $3"],
  [/^(\S+) cannot hold (\S+) of .* at least (\S+),/, "в $1 не помещаются каталоги на $2; укажите хотя бы $3"],
  [/^(`.*`) is not a profile id/, "$1 не подходит; нужны строчные латинские буквы, цифры и дефисы, до 63 знаков"],
  [/^(`\w+`) is refused, as isolation/, "имя $1 запрещено: изоляция у всех профилей одинакова"],
  [/^a profile needs an id/, "укажите идентификатор, например `node-22`"],
  [/^a profile needs a source/, "укажите базу, Dockerfile или готовый образ"],
  [/^(`.*`) is not a name/, "$1 не подходит; допустимы строчные латинские буквы, цифры и `.+_-`"],
  [/^(`.*?`) is not a pinned image/, "$1 — не закреплённый образ; нужен вид `репозиторий@sha256:…`"],
  [/^(`.*?`) must be one path under/, "$1 должна указывать внутрь /cache, например `/cache/npm`"],
  [/^this is longer than (\d+)/, "здесь больше $1 знаков; сократите текст"],
]);

/** The names and descriptions of the built-in profiles. */
const BUILT_IN = /** @type {[RegExp, string][]} */ ([
  [/^Base$/, "Базовый"],
  [/^Browser end-to-end tests$/, "Браузерные тесты"],
  [/, with /, " с "],
  [/ and /g, " и "],
  [/ for /, " для "],
]);

/** @param {string} message */
export function translate(message) {
  const phrase = language() === "ru" && PHRASES.find(([pattern]) => pattern.test(message));
  const text = phrase ? message.match(phrase[0])?.[0].replace(...phrase) ?? message : message;
  return text.replace(/^\p{Ll}(?=\p{Ll}* )/u, (letter) => letter.toUpperCase());
}

/**
 * @param {import("./api.js").Profile} profile
 * @param {"name" | "description"} field
 */
export function label(profile, field) {
  if (!profile.builtin || language() !== "ru") return profile[field];
  return BUILT_IN.reduce((text, [pattern, russian]) => text.replace(pattern, russian), profile[field]);
}
