//go:build linux && !tutti_static

package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/testenv"
)

// NCCL needs a GPU, so a library with its signatures stands in. It takes only the id that it has made.
const standIn = `
#include <string.h>
typedef struct { char bytes[128]; } id;
static const id made = {"%s"};
int ncclGetUniqueId(id *out) { *out = made; return 0; }
int ncclCommInitRank(long *comm, int size, id given, int rank) { *comm = 10 * size + rank; return memcmp(&given, &made, 128) != 0; }
const char *ncclGetErrorString(int status) { return "another id"; }
void ncclGetVersion(void) {}
void ncclAllReduce(void) {}
void ncclCommDestroy(void) {}
`

func TestTheIDReachesTheLibraryOnAllRanks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "libnccl.so")
	if _, err := loadNCCL(path); err == nil || !strings.Contains(err.Error(), "-library") {
		t.Errorf("a missing library gives %v", err)
	}
	cc := exec.Command(testenv.Program(t, "cc"), "-shared", "-fPIC", "-o", path, "-x", "c", "-")
	cc.Stdin = strings.NewReader(fmt.Sprintf(standIn, strings.Repeat(rand.Text(), 5)[:128]))
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	nccl, err := loadNCCL(path)
	if err != nil {
		t.Fatal(err)
	}
	err = tutti.Local(t.Context(), 3, func(ctx context.Context, c *tutti.Comm) error {
		id, err := shareID(ctx, c, nccl)
		if err != nil {
			return err
		}
		var comm uintptr
		if err := nccl.check(nccl.commInitRank(&comm, 3, id, int32(c.Rank()))); err != nil || int(comm) != 30+c.Rank() {
			return fmt.Errorf("the library has got the size and rank %d, and says %v", comm, err)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
