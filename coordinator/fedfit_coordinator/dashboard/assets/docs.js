// Without `validatorUrl: null`, Swagger UI shows the document's address to a service of its makers.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null });
