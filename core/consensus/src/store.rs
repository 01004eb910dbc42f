//! Raft's log and state machine, in memory. Nothing need outlast the process, since one that starts
//! again is a new node.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use bluefog_membership::State;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{
    EntryResponder, IOFlushed, LogState, RaftLogReader, RaftLogStorage, RaftSnapshotBuilder,
    RaftStateMachine,
};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{EntryPayload, OptionalSend};
use parking_lot::Mutex;

use crate::raft::{Entry, Types};

/// `None` before the era's first entry.
pub(crate) type Data = Option<Arc<State>>;
pub(crate) type Snapshot = SnapshotOf<Types, Data>;
pub(crate) type Raft = openraft::Raft<Types, Store>;

#[derive(Default)]
struct Contents {
    vote: Option<VoteOf<Types>>,
    entries: BTreeMap<u64, EntryOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    /// How far `state` has come.
    applied: SnapshotMetaOf<Types>,
    state: Data,
    snapshot: Option<Snapshot>,
}

#[derive(Clone)]
pub(crate) struct Store {
    contents: Arc<Mutex<Contents>>,
    on_state: Arc<dyn Fn(Arc<State>) + Send + Sync>,
}

impl Store {
    pub fn new(on_state: impl Fn(Arc<State>) + Send + Sync + 'static) -> Self {
        Self { contents: Arc::default(), on_state: Arc::new(on_state) }
    }

    fn publish(&self) {
        let state = self.contents.lock().state.clone();
        state.into_iter().for_each(&*self.on_state);
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<Range: RangeBounds<u64> + Clone + Debug + OptionalSend>(
        &mut self,
        range: Range,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.contents.lock().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.contents.lock().vote)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let Contents { entries, purged, .. } = &*self.contents.lock();
        let last_log_id = entries.values().next_back().map(|entry| entry.log_id).or(*purged);
        Ok(LogState { last_purged_log_id: *purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.contents.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<Entries>(&mut self, entries: Entries, done: IOFlushed<Types>) -> io::Result<()>
    where
        Entries: IntoIterator<Item = EntryOf<Types>> + OptionalSend,
    {
        self.contents.lock().entries.extend(entries.into_iter().map(|it| (it.log_id.index, it)));
        done.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.contents.lock().entries.split_off(&last.map_or(0, |last| last.index + 1));
        Ok(())
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let mut contents = self.contents.lock();
        contents.entries = contents.entries.split_off(&(last.index + 1));
        contents.purged = Some(last);
        Ok(())
    }
}

impl RaftStateMachine<Types> for Store {
    type SnapshotData = Data;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.contents.lock().applied.clone();
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let Contents { applied, state, .. } = &mut *self.contents.lock();
            applied.last_log_id = Some(entry.log_id);
            match (entry.payload, state) {
                (EntryPayload::Membership(nodes), _) => {
                    applied.last_membership =
                        StoredMembershipOf::<Types>::new(applied.last_log_id, nodes);
                }
                (EntryPayload::Normal(Entry::Restore(first)), state @ None) => {
                    *state = Some(first.into());
                }
                (EntryPayload::Normal(Entry::Command(command)), Some(state)) => {
                    Arc::make_mut(state).apply(&command);
                }
                _ => {}
            }
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        self.publish();
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        data: Data,
    ) -> io::Result<()> {
        {
            let Contents { applied, state, .. } = &mut *self.contents.lock();
            (*applied, *state) = (meta.clone(), data);
        }
        self.publish();
        self.build_snapshot().await.map(drop)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.contents.lock().snapshot.clone())
    }
}

impl RaftSnapshotBuilder<Types> for Store {
    type SnapshotData = Data;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let Contents { applied, state, snapshot, .. } = &mut *self.contents.lock();
        Ok(snapshot.insert(Snapshot { meta: applied.clone(), snapshot: state.clone() }).clone())
    }
}
