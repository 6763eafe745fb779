SwaggerUIBundle({
  // Unlike the page's URL, this URL never contains credentials, which fetch rejects.
  url: new URL("openapi.json", location.origin + location.pathname).href,
  dom_id: "#api",
  tryItOutEnabled: true,
  validatorUrl: null,
  // With this header, a rejected token returns 401 without opening a password dialog.
  requestInterceptor(request) {
    request.headers["X-Requested-With"] = "fetch";
    return request;
  },
  showMutatedRequest: false,
});
