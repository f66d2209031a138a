//go:build !linux || tutti_static

package launcher

import "errors"

func broadcastPMIx(int, bool, string) (string, error) {
	return "", errors.New("this build of tutti cannot load libpmix")
}
