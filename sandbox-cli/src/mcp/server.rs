//! The tools in MCP's terms.

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use sandbox_runner::util::excerpt;

use super::workbench::Workbench;

const INSTRUCTIONS: &str = "These tools work in an isolated sandbox. Relative paths start at its workspace, \
    and files there last between calls.";

pub(super) struct Server(pub(super) Arc<Workbench>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandbox-runner", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.0.definitions().map(|tool| {
            let annotations = ToolAnnotations::new().read_only(tool.is_read_only());
            Tool::new(tool.name(), tool.description(), tool.schema()).with_annotations(annotations)
        });
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !self.0.definitions().any(|tool| tool.name() == request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {}", excerpt(&request.name)), None));
        }
        let call = self.0.call(&request.name, request.arguments.unwrap_or_default().into());
        // Dropping the call is what stops its command.
        let answer = context.ct.run_until_cancelled(call).await.unwrap_or_else(|| Err("Cancelled.".into()));
        let result = match answer {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(text) => CallToolResult::error(vec![ContentBlock::text(text)]),
        };
        Ok(result.into())
    }
}
