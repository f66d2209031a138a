package installtest

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/manual"
	"github.com/tutti/tutti/internal/testenv"
)

const module = "github.com/tutti/tutti"

// A user has an empty home and a bare environment, in which the project's address leads to a local repository.
// Where the tests run as root, the user also has no network, and cannot see the checkout.
type user struct {
	t      *testing.T
	id     int
	home   string
	mounts []string // pairs of a folder and the place where the user finds it
	env    []string
}

// forEachUser runs a test as the present user and, if that is root, as nobody too.
func forEachUser(t *testing.T, test func(*testing.T, *user)) {
	dist := release(t)
	t.Parallel()
	ids := []int{os.Geteuid()}
	if ids[0] == 0 {
		ids = append(ids, 65534)
	}
	for _, id := range ids {
		t.Run(fmt.Sprint("uid ", id), func(t *testing.T) {
			t.Parallel()
			test(t, newUser(t, id, dist))
		})
	}
}

func newUser(t *testing.T, id int, dist string) *user {
	dir, err := os.MkdirTemp(scratch, "user")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	u := &user{t: t, id: id, home: dir + "/home"}
	// lend makes a folder readable, though it may lie in root's home.
	lend := func(name, folder string) string {
		if os.Geteuid() != 0 {
			return folder
		}
		u.mounts = append(u.mounts, folder, filepath.Join(dir, name))
		return filepath.Join(dir, name)
	}
	goEnv := func(name string) string { return strings.TrimSpace(run(t, "go", "env", name)) }
	cache := lend("cache", goEnv("GOCACHE"))
	u.env = []string{
		"HOME=" + u.home, "DIST=" + dist,
		"PATH=" + u.home + "/go/bin:" + lend("go", goEnv("GOROOT")) + "/bin:/usr/bin:/bin",
		"TORCH_PYTHON=" + lend("pytorch", testenv.Conda(t, "pytorch")) + "/bin/python",
		"OLDEST_PYTHON=" + lend("python", testenv.Conda(t, "dist")) + "/bin/python",
		"GOPROXY=file://" + lend("modules", goEnv("GOMODCACHE")) + "/cache/download", "GOSUMDB=off", "GOPRIVATE=" + module,
		"GOFLAGS=-trimpath -modcacherw", "CGO_ENABLED=0", "GOTOOLCHAIN=local",
	}
	bash(t, `chmod 755 "$1" && install -d -o "$2" "$1/home"`, dir, strconv.Itoa(id))
	// Links to the entries of Go's cache spare each user a minute of compiling.
	u.sh(`mkdir -p .cache/go-build && { cp -rs "$1"/?? .cache/go-build 2>/dev/null || true; }
		git config --global safe.directory '*'
		git config --global "url.file://$2.insteadOf" "https://$3"`, cache, filepath.Join(scratch, "origin"), module)
	return u
}

// isolate takes the checkout, a user's id, and pairs of folders up to "--". It runs the rest.
const isolate = `
	checkout=$1 id=$2 && shift 2
	while [[ $1 != -- ]]; do mkdir -p "$2" && mount --bind -o ro "$1" "$2" && shift 2; done
	mount -t tmpfs -o ro hidden "$checkout"
	PATH=$PATH:/usr/sbin:/sbin ip link set lo up
	exec setpriv --reuid "$id" --regid "$id" --clear-groups "$@"`

// sh runs a script in the user's home, and returns all that it prints.
func (u *user) sh(script string, args ...string) string {
	u.t.Helper()
	var argv []string
	if os.Geteuid() == 0 {
		testenv.Program(u.t, "ip")
		argv = append(argv, "unshare", "--mount", "--net", "bash", "-euc", isolate, "bash", testenv.Path(u.t, "."), strconv.Itoa(u.id))
		argv = append(append(argv, u.mounts...), "--")
	}
	argv = append(append(argv, "env", "--ignore-environment", "--chdir", u.home), u.env...)
	return run(u.t, append(append(argv, "bash", "-eo", "pipefail", "-c", script, "bash"), args...)...)
}

// after returns a shell of the user's in which each script follows setup.
func (u *user) after(setup string) manual.Shell {
	return func(script string) string { return u.sh(setup + "\n" + script) }
}

// save writes a file under the user's home.
func (u *user) save(name, text string) {
	u.t.Helper()
	u.sh(`mkdir -p "$(dirname "$1")" && printf %s "$2" >"$1"`, name, text)
}
