// Starts Swagger UI on /docs.

const domNode = document.getElementById("docs");

SwaggerUIBundle({
  domNode,
  url: domNode.dataset.schema,
  deepLinking: true,
  defaultModelsExpandDepth: 0, // The list of all schemas takes seconds to draw, so it starts closed.
  showExtensions: true,
  showCommonExtensions: true,
  validatorUrl: null, // Its badge would send this server's address to swagger.io.
});
