// Requests to the server, with the API key.
export const hasKey = () => Boolean(sessionStorage.getItem("key"));

export function call(path, options = {}) {
  // A header holds bytes, and the key may be any text.
  const bytes = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  return fetch(path, { ...options, headers: bytes ? { Authorization: `Bearer ${bytes}` } : {} });
}

export async function checked(response) {
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Changes something on the server. The page learns of it from a "changed" event, whose detail is the error or "".
export async function act(method, path, body) {
  let error = "";
  try {
    await checked(await call(path, { method, body: body && JSON.stringify(body) }));
  } catch (failure) {
    error = failure.message;
  }
  dispatchEvent(new CustomEvent("changed", { detail: error }));
  return !error;
}
