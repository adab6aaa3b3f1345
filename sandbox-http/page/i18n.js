/** Every text of the page, in English and then Russian. `{}` stands for the argument. */

export const LANGUAGES = { en: "English", ru: "Русский" };

/** @type {Record<string, [string, string]>} */
const MESSAGES = {
  "brand": ["Sandboxes", "Песочницы"],
  "title": ["Sandbox profiles", "Профили песочниц"],
  "subtitle": [
    "The environments that agents run commands in. Each is pinned to one exact image.",
    "Среды, в которых агенты выполняют команды. За каждой закреплён точный образ.",
  ],
  "language": ["Language", "Язык"],
  "role.reader": ["read-only", "только чтение"],
  "role.writer": ["can edit", "может изменять"],
  "loading": ["Loading…", "Загрузка…"],
  "retry": ["Try again", "Повторить"],
  "continue": ["Continue", "Продолжить"],
  "cancel": ["Cancel", "Отмена"],
  "unsaved": ["Press Esc again to discard your changes.", "Нажмите Esc ещё раз, чтобы отбросить изменения."],
  "close": ["Close", "Закрыть"],
  "new": ["New profile", "Новый профиль"],
  "create": ["Create profile", "Создать профиль"],
  "save": ["Save changes", "Сохранить"],
  "saved": ["Profile saved", "Профиль сохранён"],
  "edit": ["Edit", "Изменить"],
  "editing": ["Edit “{}”", "Профиль «{}»"],
  "delete": ["Delete", "Удалить"],
  "deleted": ["Profile deleted", "Профиль удалён"],
  "delete.title": ["Delete “{}”?", "Удалить «{}»?"],
  "delete.text": [
    "Agents that use this profile will get an error instead of a new sandbox. This cannot be undone.",
    "Агенты с этим профилем получат ошибку вместо новой песочницы. Отменить удаление нельзя.",
  ],
  "default": ["Default", "По умолчанию"],
  "builtin": ["built-in", "встроенный"],
  "builtin.note": [
    "This profile is built in. Only its resources and cache variables can change.",
    "Это встроенный профиль: изменить можно только ресурсы и переменные кэша.",
  ],
  "cpus": ["{} CPU", "{} CPU"],
  "unit.k": ["KiB", "КиБ"],
  "unit.m": ["MiB", "МиБ"],
  "unit.g": ["GiB", "ГиБ"],
  "unit.t": ["TiB", "ТиБ"],

  "column.profile": ["Profile", "Профиль"],
  "column.toolchains": ["Toolchains", "Инструменты"],
  "column.resources": ["Resources", "Ресурсы"],
  "column.image": ["Image", "Образ"],
  "column.actions": ["Actions", "Действия"],
  "column.when": ["When", "Когда"],
  "column.who": ["Who", "Кто"],
  "column.duration": ["Duration", "Длительность"],
  "column.result": ["Result", "Результат"],
  "column.change": ["Change", "Событие"],

  "state.ready": ["Ready", "Готов"],
  "state.not_built": ["Not built", "Не собран"],
  "state.missing": ["Image missing", "Нет образа"],
  "state.unchecked": ["Cannot check", "Не проверен"],
  "state.outdated": ["Base has changed", "База обновилась"],
  "state.superseded": ["Recipe changed meanwhile", "Рецепт успел измениться"],
  "state.building": ["In progress", "В работе"],
  "state.failed": ["Failed", "Ошибка"],
  "state.succeeded": ["Succeeded", "Успешно"],
  "state.cancelled": ["Stopped", "Остановлено"],

  "section.image": ["Image", "Образ"],
  "section.resources": ["Resources", "Ресурсы"],
  "source.recipe": ["Base and packages", "База и пакеты"],
  "source.dockerfile": ["Dockerfile", "Dockerfile"],
  "source.image": ["Existing image", "Готовый образ"],
  "preview": ["Show the resulting Dockerfile", "Показать итоговый Dockerfile"],
  "line": ["Line {}", "Строка {}"],
  "field.id": ["ID", "Идентификатор"],
  "field.name": ["Name", "Название"],
  "field.description": ["Description", "Описание"],
  "field.toolchains": ["Toolchains", "Инструменты"],
  "field.base": ["Base", "База"],
  "field.packages": ["System packages", "Системные пакеты"],
  "field.dockerfile_override": ["Dockerfile", "Dockerfile"],
  "field.image": ["Image with its digest", "Образ с дайджестом"],
  "field.memory": ["Memory", "Память"],
  "field.cpus": ["CPUs", "Процессоры"],
  "field.scratch_size": ["/scratch", "/scratch"],
  "field.tmp_size": ["/tmp", "/tmp"],
  "field.shm_size": ["/dev/shm", "/dev/shm"],
  "field.cache_env": ["Cache variables", "Переменные кэша"],
  "field.docker_socket": ["Mount the host’s Docker socket", "Подключить Docker-сокет хоста"],
  "field.work": ["What will the agent do?", "Что будет делать агент?"],
  "field.token": ["Access token", "Токен доступа"],
  "hint.packages": [
    "Separate them with spaces. A change needs a new build.",
    "Через пробел. После изменения нужна новая сборка.",
  ],
  "hint.dockerfile_override": [
    "It is built with no context, so it cannot copy local files. A change needs a new build.",
    "Сборка идёт без контекста, локальные файлы недоступны. После изменения нужна новая сборка.",
  ],
  "hint.image": [
    "A tag alone is not accepted, since it can move.",
    "Одного тега недостаточно: его можно переназначить.",
  ],
  "hint.sizes": [
    "Write sizes as 512m or 2g. The three folders count towards the memory.",
    "Размеры задаются как 512m или 2g. Все три каталога расходуют память песочницы.",
  ],
  "hint.cache_env": [
    "One NAME=value on each line, pointing into /cache.",
    "По одной на строке: ИМЯ=значение, путь внутри /cache.",
  ],
  "hint.work": [
    "A model proposes a profile. Nothing is saved until you have reviewed it.",
    "Модель предложит профиль. Он сохранится только после вашей проверки.",
  ],
  "hint.token": [
    "Paste the token that the server printed when it started, or sign in to your service and reload.",
    "Вставьте токен, который сервер вывел при запуске, или войдите в свой сервис и обновите страницу.",
  ],
  "token.wrong": ["That token was not accepted.", "Этот токен не подошёл."],
  "socket.tag": ["root on the host", "root на хосте"],
  "socket.warning": [
    "With the socket, any command in this profile is root on the host. Use it only for code that you fully trust.",
    "С сокетом любая команда в этом профиле получает права root на хосте. Только для полностью доверенного кода.",
  ],
  "socket.disabled": ["It is switched off on this installation.", "В этой установке сокет отключён."],

  "wizard": ["From a description", "Из описания"],
  "wizard.example": [
    "Run our Python tests and turn the reports into PDF files.",
    "Запускать наши тесты на Python и превращать отчёты в PDF.",
  ],
  "wizard.propose": ["Propose a profile", "Предложить профиль"],
  "wizard.waiting": ["Asking the model…", "Ждём ответа модели…"],
  "wizard.draft": ["A draft from the model, not saved yet", "Черновик от модели, ещё не сохранён"],
  "wizard.off": [
    "No model is configured on this installation. An administrator can connect one in the server’s settings.",
    "В этой установке не настроена модель. Администратор может подключить её в настройках сервера.",
  ],

  "build": ["Build", "Собрать"],
  "rebuild": ["Rebuild", "Пересобрать"],
  "pull": ["Pull", "Скачать"],
  "log": ["View log", "Открыть лог"],
  "build.title": ["Build of “{}”", "Сборка «{}»"],
  "pull.title": ["Pull of “{}”", "Загрузка «{}»"],
  "build.running": ["It carries on if you close this window.", "Окно можно закрыть: работа продолжится."],
  "build.done": ["New sandboxes start from this image.", "Новые песочницы запустятся из этого образа."],
  "build.stop": ["Stop", "Остановить"],
  "pinned": ["Pinned image", "Закреплённый образ"],
  "history": ["History", "История"],
  "history.title": ["Builds of “{}”", "Сборки «{}»"],
  "history.empty": ["This profile has not been built yet.", "Этот профиль ещё не собирали."],
  "audit": ["Audit log", "Журнал изменений"],
  "audit.empty": ["Nothing has changed yet.", "Изменений пока не было."],
  "audit.more": ["Show earlier changes", "Показать более ранние"],
  "sandbox.profile.created": ["Created", "Создан"],
  "sandbox.profile.updated": ["Changed", "Изменён"],
  "sandbox.profile.deleted": ["Deleted", "Удалён"],
  "sandbox.profile.built": ["Built", "Собран"],
  "sandbox.profile.build_failed": ["Build pinned nothing", "Сборка не дала образа"],
  "sandbox.profile.pulled": ["Image pulled", "Образ скачан"],
  "sandbox.profile.pushed": ["Image pushed", "Образ опубликован"],

  "error.other": ["That did not work", "Не получилось"],
  "error.offline": ["The server cannot be reached", "Сервер недоступен"],
  "error.cut": [
    "The connection broke. The work may still be running: open its log again from the list.",
    "Соединение прервалось. Работа может продолжаться: откройте её лог из списка.",
  ],
  "error.unauthenticated": ["Sign in to continue", "Войдите, чтобы продолжить"],
  "error.forbidden": ["You do not have access to this", "У вас нет доступа"],
  "error.invalid_input": ["Some values are not valid", "Некоторые значения не подходят"],
  "error.stale": [
    "Someone else has changed this profile. Close this window and open it again.",
    "Профиль изменил кто-то другой. Закройте окно и откройте его снова.",
  ],
  "error.exists": ["A profile with this ID exists already", "Профиль с таким идентификатором уже есть"],
  "error.build_failed": ["The build failed", "Сборка не удалась"],
  "error.unavailable": ["A service cannot be reached", "Один из сервисов недоступен"],
  "error.unsupported": ["This backend cannot do that", "Этот бэкенд так не умеет"],
  "error.busy": ["Too many requests; try again later", "Слишком много запросов; повторите позже"],
  "error.already_running": ["This is in progress already", "Работа уже идёт"],
  "error.image_missing": ["The image was not found", "Образ не найден"],
  "error.no_space": ["The disk is full", "На диске нет места"],
  "error.deadline_exceeded": ["It took too long", "Время ожидания истекло"],
  "error.model": ["The model gave no usable answer", "Модель не дала подходящего ответа"],
};

const STORED = "sandbox-language";
let current = localStorage.getItem(STORED) ?? navigator.language.slice(0, 2);

export function language() {
  return current === "ru" ? "ru" : "en";
}

/** @param {string} code */
export function setLanguage(code) {
  current = code;
  localStorage.setItem(STORED, code);
}

/** @param {string} key */
export function has(key) {
  return Object.hasOwn(MESSAGES, key);
}

/**
 * @param {string} key
 * @param {string | number} [argument]
 */
export function t(key, argument = "") {
  // A function, because `replace` would expand `$&` in a string.
  return has(key) ? MESSAGES[key][language() === "ru" ? 1 : 0].replace("{}", () => String(argument)) : key;
}
