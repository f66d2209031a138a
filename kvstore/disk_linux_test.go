package kvstore_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/testenv"
	"github.com/tutti/tutti/kvstore"
)

func TestAFullDiskLosesNoCheckpoint(t *testing.T) {
	if !(testenv.Cluster{Hosts: 1}).Enter(t) { // for mounts of its own
		return
	}
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		config := counting(t, kvstore.Sync)
		if err := unix.Mount("tmpfs", config.Checkpoints, "tmpfs", 0, "size=2m"); err != nil {
			t.Fatal(err)
		}
		defer unix.Unmount(config.Checkpoints, unix.MNT_DETACH) // the servers run until the test has ended
		config.CheckpointEvery = 2
		filler := filepath.Join(config.Checkpoints, "filler")
		j := newJob(t, 2, servers, config)
		j.run(t, func(w *worker) {
			w.initCounters()
			w.countUp(0.5)
			w.must(w.Checkpoint(w.ctx))
			// The disk fills up before the first byte, within a shard, and at the manifest.
			for _, room := range []int64{0, 300 << 10, 0} {
				w.once(func() {
					w.refused(os.WriteFile(filler, make([]byte, 2<<20), 0o666), "no space")
					info, err := os.Stat(filler)
					w.must(err)
					if w.step("w") == 3 {
						room = shardPages(w, filepath.Join(config.Checkpoints, "checkpoint-00000001"))
					}
					w.must(os.Truncate(filler, info.Size()-room))
				})
				w.countUp(0.5)
				w.refused(w.Checkpoint(w.ctx), "no space left on device")
			}
			w.expectStep(4)
		})
		if got := names(t, config.Checkpoints); !slices.Equal(got, []string{"checkpoint-00000001", "filler"}) {
			t.Errorf("the folder holds %q", got)
		}
		if log := j.log.text.String(); !strings.Contains(log, "a periodic checkpoint has failed") {
			t.Errorf("the log says\n%s", log)
		}
		newJob(t, 2, servers, config).run(t, func(w *worker) {
			w.initCounters()
			w.expectStep(1)
			w.once(func() { w.must(os.Remove(filler)) })
			w.must(w.Checkpoint(w.ctx))
		})
	})
}

// shardPages returns the room that a checkpoint's shards take in memory.
func shardPages(w *worker, dir string) (bytes int64) {
	paths, err := filepath.Glob(filepath.Join(dir, "shard-*"))
	w.must(err)
	for _, path := range paths {
		var stat unix.Stat_t
		w.must(unix.Stat(path, &stat))
		bytes += stat.Blocks * 512
	}
	return bytes
}
