//! The tools as a model sees them. Nothing here names a profile, an image, a limit or the network.

use super::definition::{Kind, Parameter, ToolDefinition, optional, required};

const FROM_ZERO: Kind = Kind::Number { minimum: 0 };
const FROM_ONE: Kind = Kind::Number { minimum: 1 };

const FILE: Parameter = required("path", Kind::Text, "The file's path. A relative one starts at the workspace.");
const CWD: Parameter = optional("cwd", Kind::Text, "The directory to run in. Default: the workspace.");
const PROCESS: Parameter = required("id", FROM_ONE, "The id that start_process returned.");
const SCRIPT: Parameter = required("command", Kind::Text, "Shell code, of one line or many.");
const TIMEOUT: Parameter = optional("timeout_seconds", FROM_ONE, "Stop the command after this long.");
const WAIT: Parameter =
    optional("wait_seconds", FROM_ZERO, "How long to wait for output if there is none yet. Default: 1. At most 60.");
const GLOB: Parameter = optional(
    "glob",
    Kind::Text,
    "Only paths that match, such as `*.py` (in any directory) or `src/**/*.{js,ts}` (from `path`).",
);

pub(super) const RUN_COMMAND: ToolDefinition = ToolDefinition {
    name: "run_command",
    description: "Run a shell command in the sandbox and return its output and how it ended. Files last between \
        calls; the directory and variables do not. There is no terminal and no input. Long output is cut in the \
        middle. For a server, or a program that needs input, use start_process.",
    read_only: false,
    parameters: &[SCRIPT, CWD, TIMEOUT],
};

pub(super) const RUN_IN_SHELL: ToolDefinition = ToolDefinition {
    name: "run_command",
    description: "Run a command in the sandbox's shell and return its output and how it ended. The directory, \
        variables and functions last between calls. There is no terminal and no input. Long output is cut in the \
        middle. For a server, or a program that needs input, use start_process.",
    read_only: false,
    parameters: &[SCRIPT, TIMEOUT],
};

pub(super) const OTHERS: &[ToolDefinition] = &[
    ToolDefinition {
        name: "read_file",
        description: "Read a text file, with line numbers. A long file is returned in parts: the result says where \
            to continue.",
        read_only: true,
        parameters: &[
            FILE,
            optional("start_line", FROM_ONE, "The first line to return. Default: 1."),
            optional("end_line", FROM_ONE, "The last line to return. Default: as many as fit."),
        ],
    },
    ToolDefinition {
        name: "write_file",
        description: "Create a file, or replace all of one. Missing directories are created.",
        read_only: false,
        parameters: &[FILE, required("content", Kind::Text, "The whole content of the file.")],
    },
    ToolDefinition {
        name: "edit_file",
        description: "Replace a piece of text in a file. `old_text` must match exactly, whitespace included, and \
            only once. Leave out the line numbers that read_file shows.",
        read_only: false,
        parameters: &[
            FILE,
            required("old_text", Kind::Text, "The text to replace, with enough around it to be unique."),
            required("new_text", Kind::Text, "The text to put in its place."),
            optional("replace_all", Kind::Flag, "Replace every occurrence. Default: false."),
        ],
    },
    ToolDefinition {
        name: "list_files",
        description: "List the files under a directory. Directories end in `/`. Those of version control, \
            dependencies and caches (.git, node_modules, .venv, target…) are entered only when given as `path`.",
        read_only: true,
        parameters: &[
            optional("path", Kind::Text, "The directory to list. Default: the workspace."),
            optional("depth", FROM_ONE, "How many levels to list. Default: 2, or all of them with `glob`."),
            GLOB,
        ],
    },
    ToolDefinition {
        name: "search",
        description: "Find the lines that match a regular expression, as `path:line:text`. Binary files are left \
            out, and .git, node_modules, .venv, target and the like are entered only when given as `path`.",
        read_only: true,
        parameters: &[
            required("pattern", Kind::Text, "A regular expression, with \\d, \\s, \\w and \\b but no look-around."),
            optional("path", Kind::Text, "The file or directory to search. Default: the workspace."),
            GLOB,
            optional("ignore_case", Kind::Flag, "Match upper and lower case alike. Default: false."),
        ],
    },
    ToolDefinition {
        name: "start_process",
        description: "Start a shell command that keeps running, such as a server, a watcher or a program that \
            reads input, and return its id and first output. Do not end the command with `&`.",
        read_only: false,
        parameters: &[SCRIPT, CWD, WAIT],
    },
    ToolDefinition {
        name: "read_process",
        description: "Return what a started process has printed since it was last read, and whether it still runs.",
        read_only: true,
        parameters: &[
            PROCESS,
            WAIT,
            optional("cursor", FROM_ZERO, "Read from this byte of the output instead; 0 is the start."),
        ],
    },
    ToolDefinition {
        name: "write_process",
        description: "Send input to a started process and return what it prints next.",
        read_only: false,
        parameters: &[
            PROCESS,
            required("input", Kind::Text, "The text to send, exactly. End a line with a newline."),
            optional("close_input", Kind::Flag, "Send end-of-file afterwards. Default: false."),
            WAIT,
        ],
    },
    ToolDefinition {
        name: "stop_process",
        description: "Stop a started process and everything that it started, and return its unread output.",
        read_only: false,
        parameters: &[PROCESS],
    },
    ToolDefinition {
        name: "list_processes",
        description: "List the processes started with start_process, and whether each still runs.",
        read_only: true,
        parameters: &[],
    },
];
