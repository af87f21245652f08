// Runs in every frame before the page's own scripts, and reports what a page may not do.
// Reports carry a secret, so that a page cannot claim to have drawn.
(secret, allowsWebGL) => {
  const MAX_VERTICES = 3000;
  const log = console.debug.bind(console), { apply } = Reflect;
  const fault = (text) => log(secret + "fault " + text);
  const pasting = (name) => () => fault("it uses " + name + ", and pictures must be drawn");
  const watch = (owner, name, notice) => {
    const original = owner?.[name];
    if (original) owner[name] = function (...given) {
      notice(given);
      return apply(original, this, given);
    };
  };

  addEventListener("error", (e) => fault(e.message ? "it throws " + e.message : "it loads a file"), true);
  addEventListener("unhandledrejection", (e) => fault("it throws " + e.reason), true);
  addEventListener("securitypolicyviolation", (e) => fault("it loads a file or a picture: " + e.blockedURI), true);

  for (const name of ["open", "write", "writeln"])  // they would remove the listeners
    watch(Document.prototype, name, () => fault("it uses document." + name));
  watch(Object.getPrototypeOf(document.fonts), "add", pasting("a font of its own"));
  for (const canvas of [HTMLCanvasElement, OffscreenCanvas])
    watch(canvas.prototype, "getContext", (given) => {
      const kind = given[0];
      if (!allowsWebGL || (kind !== "webgl" && kind !== "webgl2" && kind !== "experimental-webgl"))
        pasting("such a canvas")();
    });

  let hasDrawn = false;
  for (const { prototype } of [WebGLRenderingContext, WebGL2RenderingContext]) {
    watch(prototype, "createTexture", pasting("a texture"));
    watch(prototype, "scissor", pasting("scissors"));
    const counts = { drawArrays: 2, drawElements: 1, drawArraysInstanced: 2, drawElementsInstanced: 1 };
    for (const [name, place] of Object.entries(counts))
      watch(prototype, name, (given) => {
        if (given[0] < 4 || given[place] > MAX_VERTICES) pasting("points, lines or a great many vertices")();
        if (!hasDrawn) log(secret + "drawn");
        hasDrawn = true;
      });
  }
}
