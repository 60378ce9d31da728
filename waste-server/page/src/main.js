// Starts the page, and shows what is stored whenever that or the open conversation changes.

import { loadConversation, loadOverview } from "./conversations.js";
import { onStored } from "./database.js";
import { resumeForgetting } from "./forgetting.js";
import { isUnfinished, threadTo } from "./messages.js";
import { follow } from "./replies.js";
import { currentId, watchRoute } from "./route.js";
import { connect } from "./server.js";
import { focusComposer, setUpComposer, showComposer, showDraft } from "./views/composer.js";
import { setUpConnection } from "./views/connection.js";
import { setUpEngine } from "./views/engine.js";
import { setUpHeader, showHeader } from "./views/header.js";
import { setUpNotice } from "./views/notice.js";
import { setUpSettings } from "./views/settings.js";
import { setUpSidebar, showSidebar } from "./views/sidebar.js";
import { setUpThread, showThread } from "./views/thread.js";

let refreshes = 0;

async function refresh() {
  const turn = ++refreshes;
  const [{ conversations, unfinished }, { conversation, messages, attachments }] =
    await Promise.all([loadOverview(), loadConversation(currentId())]);
  if (turn !== refreshes) return;

  const thread = threadTo(messages, conversation?.leaf ?? null);
  const last = thread.at(-1);
  const running = isUnfinished(last) ? last : undefined;
  follow(unfinished, document.hidden ? undefined : running?.id);
  showHeader(conversation, Boolean(running));
  showSidebar(conversations, unfinished);
  showThread(thread, messages);
  showComposer(attachments, running);
}

setUpNotice();
setUpSettings();
setUpConnection();
setUpHeader();
setUpSidebar();
setUpThread();
setUpComposer();
setUpEngine();

onStored(() => void refresh());
document.addEventListener("visibilitychange", () => void refresh());
watchRoute(() => {
  showDraft();
  void refresh();
});
focusComposer();
await connect();
resumeForgetting();
